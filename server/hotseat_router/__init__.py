"""Sends each request to the replica that can answer it soonest. It needs no credential and imports only the spec."""
