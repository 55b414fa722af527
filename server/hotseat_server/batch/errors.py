"""What ends a batch early."""


class BatchError(Exception):
    """The batch cannot start or go on. The message says why, and has no secret in it."""
