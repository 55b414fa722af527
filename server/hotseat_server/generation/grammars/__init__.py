"""Writes llguidance's grammars for schemas, tool calls and thoughts.

What reads a client's schema may take any time and memory, and so runs only in the program that `__main__` is.
"""
