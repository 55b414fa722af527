"""Nemotron-H."""

FAMILIES: dict = {}
