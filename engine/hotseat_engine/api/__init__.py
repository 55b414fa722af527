"""What callers give the engine and get back, as plain data that needs no torch."""
