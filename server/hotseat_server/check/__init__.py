"""Finds what can be said of a manifest before it is applied. It downloads no weights, and prints nothing."""
