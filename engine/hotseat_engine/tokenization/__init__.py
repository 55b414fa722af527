"""Text to tokens and back, with no torch, so that the HTTP process can do it too."""
