"""Turns model.source into a folder on this machine.

`locate` tells the kinds of source apart. `hub` and `s3` download, by the rules in `download`, into the `cache`.
Their calls go through a `transfer`, which retries them and ends a stall. They can also write an `outline`: a copy with
everything but the weights' values.
"""
