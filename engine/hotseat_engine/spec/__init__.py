"""Describes a model and what it needs of a machine. This is arithmetic only, with no torch."""
