"""Harmony, in which gpt-oss answers with a series of messages. Each has a header that gives its channel."""

import re
from dataclasses import dataclass

from hotseat_server.chat.answers.stream import SHORT_SPACE, Reading, Sink, Stream

_ENDS, _STARTS = ("<|end|>", "<|call|>", "<|return|>"), ("<|start|>", "<|channel|>")
_AFTER_START = {"<|start|>": ("assistant",), "<|channel|>": ("analysis", "commentary", "final")}
_BODY = "<|message|>"
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
# The recipient may stand before the channel or after it.
_RECIPIENT = re.compile(r"to=([^\s<]{1,256})")
_HEADER_WORDS = re.compile(r"<\|start\|>(assistant)?|<\|channel\|>(analysis|commentary|final)?")


@dataclass(frozen=True, kw_only=True)
class Header:
    is_analysis: bool = False
    recipient: str = ""
    stray_text: str = ""
    """What the model wrote in a header that it never ended."""


def read_header(stream: Stream) -> Reading[Header]:
    """Reads up to a message's body. Text without a header is taken for the answer."""
    while (yield from stream.accept(*_ENDS)):
        yield from stream.span()
    if not (yield from stream.sees((*_STARTS, " to=", "to=functions."))):
        return Header()
    pieces: list[str] = []
    if not (yield from stream.until((_BODY,), pieces.append)):
        return Header(stray_text=_HEADER_WORDS.sub("", "".join(pieces)))
    stream.skip(_BODY)
    header = "".join(pieces)
    channel, recipient = _CHANNEL.search(header), _RECIPIENT.search(header)
    return Header(is_analysis=bool(channel and channel[1] == "analysis"), recipient=recipient[1] if recipient else "")


def read_body(stream: Stream, sink: Sink) -> Reading[str]:
    """Returns the marker that ends a message, still unread. One that no header follows is only mentioned."""
    while marker := (yield from stream.until((*_ENDS, *_STARTS), sink)):
        space, following = yield from stream.look(SHORT_SPACE, len(marker))
        if not following or (yield from stream.sees(_AFTER_START.get(marker, _STARTS), len(marker + space))):
            break
        stream.skip(marker)
        sink(marker)
    return marker
