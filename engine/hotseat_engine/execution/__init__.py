"""Runs a step on a device: `layout` flattens it, and `runner` calls the model or has `replay` repeat its calls."""
