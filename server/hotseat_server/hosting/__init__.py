"""Keeps models loaded, and lets one give way to the next without a request noticing.

A `host` has slots. In each `slot`, a `supervisor` moves through its `states` towards its assignment, by the `steps` of
a switch, and a `gate` binds each request to one loaded model, or holds it while there is none. All slots take their
`engines` from one pool, which keeps the `ledger` of memory. The `arbiter` shares that memory out, and has a slot's
`residency` park or unload its model. The slots are those of a `model_list` or of `inline` loading, or there is one.

This package may not import the APIs or the metrics, and reaches engine processes only through `interfaces`. It reads
the time from the event loop, so that tests can run it on a simulated clock.
"""
