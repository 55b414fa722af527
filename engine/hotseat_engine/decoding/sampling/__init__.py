"""From logits to the next token.

`batch` serves every request that uses no more than temperature, top-k and top-p. Any other has a `chain` of `steps`,
which may be held to a grammar by a `matcher`. `phrases` finds banned strings in what was picked.
"""
