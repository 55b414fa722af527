"""Runs a model of no native family as the code that `transformers` has for it, on our paged attention.

`probe` finds out whether that would be right, and `model` does it. Importing either takes seconds.
"""
