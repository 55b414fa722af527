"""Batch jobs. The input is read into a ledger on disk, and each request goes to the routes of the HTTP API.

The routes run in this process or on a remote server, and nothing else differs. The output is the only state that a run
leaves. This package parses no arguments, and does not validate request bodies.
"""
