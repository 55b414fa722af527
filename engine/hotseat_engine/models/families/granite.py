"""Granite 3 and 4."""

FAMILIES: dict = {}
