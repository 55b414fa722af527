"""Reads a model's answer as it streams: its reasoning, its text and its tool calls."""
