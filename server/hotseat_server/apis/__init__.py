"""The HTTP routes. A dialect is one package here and one entry in `dialects`, and may not import another dialect."""
