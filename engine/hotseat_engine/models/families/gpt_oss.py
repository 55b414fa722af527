"""gpt-oss."""

FAMILIES: dict = {}
