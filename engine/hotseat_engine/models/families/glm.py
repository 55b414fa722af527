"""GLM-4.5 and GLM-4.7-Flash."""

FAMILIES: dict = {}
