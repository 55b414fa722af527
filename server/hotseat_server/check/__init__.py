"""`hotseat check`: what can be said of a manifest before it is applied."""
