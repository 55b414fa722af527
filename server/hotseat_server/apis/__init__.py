"""The HTTP APIs, one package each."""
