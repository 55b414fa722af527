"""Llama 4."""

FAMILIES: dict = {}
