"""Qwen3-Next and Qwen3.5."""

FAMILIES: dict = {}
