"""Decides what to do about one ModelServer, and gives each action its reason. It does no I/O and reads no clock."""
