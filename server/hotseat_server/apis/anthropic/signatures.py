"""The signature of a thinking block. Clients need one, and send it back with the block. It proves nothing here."""

import base64
import hashlib

_CARRIES_THOUGHT = "thought:"


def sign(thought: str, *, is_omitted: bool) -> str:
    """A thought that is left out of its block travels in the signature, so that the next turn's prompt has it."""
    if is_omitted:
        return _CARRIES_THOUGHT + base64.b64encode(thought.encode()).decode()
    return base64.b64encode(hashlib.sha256(thought.encode()).digest()).decode()


def omitted_thought(signature: str) -> str:
    """It is empty for any other signature, such as another provider's."""
    if not signature.startswith(_CARRIES_THOUGHT):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_CARRIES_THOUGHT)).decode()
    except ValueError:
        return ""
