import random

import pytest
import tokenizers
from tokenizers import decoders

from hotseat_engine import RequestError
from hotseat_engine.tokenization.detokenizer import TextStream, Thought
from hotseat_engine.tokenization.tokenizer import Tokenizer, TokenizerData
from tests.support.models import byte_tokenizer


def sentencepiece():
    """As Llama 2's works: a mark for spaces, single bytes for what has no token, and a BOS."""
    words = ["<s>", "▁Hello", "▁world", "!", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def streamed(tokenizer, prompt, tokens, stops=()):
    stream, pieces = TextStream(tokenizer, prompt, stops), []
    for token in tokens:
        pieces.append(stream.add(token))
        if stream.stopped is not None:
            break
    return [*pieces, stream.finish()]


def test_text_ends_before_the_first_stop_string_to_be_completed():
    rng, tokenizer = random.Random(0), byte_tokenizer()
    for _ in range(300):
        text = "".join(rng.choices("ab é😀", k=30))
        stops = ["".join(rng.choices("ab é😀", k=rng.randint(2, 4))) for _ in range(rng.randint(0, 3))]
        ends = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
        assert "".join(streamed(tokenizer, b"prompt", text.encode(), stops)) == (text[: min(ends)[1]] if ends else text)


@pytest.mark.parametrize(
    ("opener", "text", "kept"),
    [
        ("<t>", "\n<t>a\nb</t>\n\nc\nd", "\n<t>a\nb</t>\n\nc"),
        ("", "a<\n</t>\nc<d", "a<\n</t>\nc"),
        ("<t>", "a<t>b", "a"),
        ("<t>", " <x", " "),
        ("<t>", " <t", " "),
        ("<t>", "<t>a\n</", "<t>a\n</"),
    ],
)
def test_a_stop_string_counts_only_after_the_thought(opener, text, kept):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["a\nb</", "t>\n\nc\nd"])
    for tokens in (text.encode(), tokenizer.encode(text).ids):
        stream = TextStream(tokenizer, b"prompt", ["\n", "<"], thought=Thought(opener, "</t>"))
        pieces = [stream.add(token) for token in tokens if stream.stopped is None]
        assert "".join(pieces) + stream.finish() == kept


def test_only_what_may_start_a_stop_string_is_withheld():
    assert streamed(byte_tokenizer(), b">", b"xabxa", ["abc"]) == ["x", "", "", "abx", "", "a"]


def test_broken_characters_come_out_as_a_plain_decode_gives_them():
    rng, tokenizer = random.Random(0), byte_tokenizer()
    for _ in range(200):
        prompt, tokens = (rng.choices([*"a😀é".encode(), 0xFF], k=count) for count in (5, 12))
        assert "".join(streamed(tokenizer, prompt, tokens)) == tokenizer.decode(tokens)


def test_sentencepiece_keeps_the_first_space_and_survives_invalid_bytes():
    assert "".join(streamed(sentencepiece(), [0, 1], [2, 3])) == " world!"
    for end in ("😀\n", "龘龘"):
        assert "".join(streamed(sentencepiece(), [0, 1, *(4 + byte for byte in end.encode())], [2])) == " world"
    text = "".join(streamed(sentencepiece(), [0, 1], [4 + byte for byte in b"\xc3\xa9\xff"] + [3, 2]))
    assert text == "é\ufffd! world"


@pytest.mark.parametrize(
    ("make", "tokens", "expected"),
    [
        (byte_tokenizer, range(257), bytes(range(256)) + b"<eos>"),
        (sentencepiece, [1, 4 + 0xC3, 4 + 0xA9, 4 + 0x20, 0], " Helloé <s>".encode()),
    ],
)
def test_token_bytes_join_up_to_the_text(make, tokens, expected):
    tokenizer = Tokenizer(TokenizerData(make().to_str(), None, {}), 100)
    assert b"".join(map(tokenizer.token_bytes, tokens)) == expected


def test_a_huge_text_is_refused_from_its_start_but_a_long_one_of_few_tokens_is_not():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["x" * 30])
    limited = Tokenizer(TokenizerData(tokenizer.to_str(), None, {}), 100)
    assert limited.encode("x" * 3000) == [257] * 100
    with pytest.raises(RequestError, match="over 800 tokens"):
        limited.encode("y" * 10**7)


def test_bos_is_added_once():
    tokenizer = Tokenizer(TokenizerData(sentencepiece().to_str(), "{{ bos_token }}!", {"bos_token": "<s>"}), 100)
    assert tokenizer.encode("!") == tokenizer.encode("<s>!") == tokenizer.encode_chat([{"role": "user"}]) == [0, 3]
