"""Fetches a model and checks it, before any of it is on a device."""
