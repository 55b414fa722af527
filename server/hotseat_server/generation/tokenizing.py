"""Turns an input into tokens, cut to fit where the request allows that."""

from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.generation.request import StoryInput


def tokenize_text(
    tokenizer: Tokenizer, content: str | list[int], *, add_special_tokens: bool, keep_last: int | None
) -> list[int]:
    """If the tokens start with BOS, they still do after the cut."""
    encode = tokenizer.encode if keep_last is None else tokenizer.encode_end
    tokens = encode(content, add_special_tokens) if isinstance(content, str) else content
    if keep_last is None or len(tokens) <= keep_last:
        return tokens
    start = tokenizer.start_tokens
    head = start[: max(keep_last - 1, 0)] if tokens[: len(start)] == start else []
    return head + _last(tokens, keep_last - len(head))


def tokenize_story(tokenizer: Tokenizer, story: StoryInput, *, room: int, eos_tokens: frozenset[int]) -> list[int]:
    """At most `room` tokens: BOS, the end of the memory, and the end of the text."""
    bos, start = tokenizer.data.special_tokens.get("bos_token", ""), tokenizer.start_tokens
    # Where the tokenizer adds no BOS, that token may be an ordinary tag that the text needs.
    tokens = tokenizer.encode_end(story.memory + story.text.removeprefix(bos if start else ""))
    if len(tokens) > room:
        memory, start = tokenizer.encode_end(story.memory)[len(start) :], start[: room - 1]
        room -= len(start)
        # The text keeps a tenth of the room, since a prompt that is all memory would make every answer the same.
        text_length = len(tokenizer.encode_end(story.text, False))
        memory = _last(memory, room - min(text_length, -(-room // 10)))
        tokens = start + memory + _last(tokens, room - len(memory))
    # A model cannot start from no tokens. In training, texts started after BOS or EOS.
    return tokens or tokenizer.encode_all(bos, False) or sorted(eos_tokens)[:1]


def _last(tokens: list[int], count: int) -> list[int]:
    return tokens[max(len(tokens) - count, 0) :]
