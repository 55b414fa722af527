"""What is known of an adapter without its weights."""

from msgspec import Struct


class AdapterInfo(Struct, frozen=True):
    key: str
    """A hash of its weights. The engine and the prefix cache know it by this, and never by a name."""
    soft_tokens: int
    """The tokens that a soft prompt takes of the context, or 0 for LoRA."""
    commit: str | None
    """Set for an adapter that was downloaded."""
    num_bytes: int
    """Once it is loaded, on the rank that holds the most of it."""
