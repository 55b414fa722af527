"""MiniMax-M2."""

FAMILIES: dict = {}
