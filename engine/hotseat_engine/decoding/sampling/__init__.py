"""From logits to the next token. Nothing here may know of the scheduler or of the model.

`batch` samples on the host, in one go for all requests that use no more than temperature, top-k and top-p. Any other
request has a `chain` of `samplers`. `device` does the same work on a GPU. `matcher` finds the tokens that a grammar
allows, and `phrases` finds banned strings in what was picked.
"""
