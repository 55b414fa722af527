"""DeepSeek-V3 and Kimi-K2."""

FAMILIES: dict = {}
