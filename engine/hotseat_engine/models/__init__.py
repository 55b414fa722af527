"""One decoder, the configuration that drives it, and how each family's checkpoints map onto the two."""
