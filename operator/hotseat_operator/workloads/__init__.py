"""Renders the objects that a ModelServer owns. It does no I/O, reads no clock and knows nothing of rollouts."""
