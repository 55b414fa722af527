"""Generates text: the engine loop, sampling, grammars and speculative decoding."""
