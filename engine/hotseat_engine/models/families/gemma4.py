"""Gemma 4."""

FAMILIES: dict = {}
