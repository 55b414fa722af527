"""From a request to its tokens, for every API.

An API's request is an `ask`: the `fields` that say how to sample, and its own way to make prompts. The `path` runs it.
"""
