"""How one model gives way to the next without a request noticing.

The `supervisor` moves towards its assignment, with engines from the `loader`. Requests pass the `gate`, which binds
each to one `served` revision, or holds it while there is none.
"""
