"""What a checkpoint's tokenizer files mean. The oracle is the `tokenizers` library on a tokenizer.json."""

import base64
import json
import shutil

import pytest
import tokenizers
import transformers

from hotseat_engine import ModelError
from hotseat_engine.loading.formats import open_checkpoint
from hotseat_engine.loading.tokenizer import read_tokenizer
from hotseat_engine.spec.pooling import Pooling
from hotseat_engine.tokenization.tokenizer import BYTE_OF, Tokenizer
from hotseat_spec.settings import ModelSettings
from tests.support.embedders import MINI
from tests.support.models import GPT2, SMOL, byte_tokenizer, real

TEXTS = ["Steps:\n\n1.", " It's 2024,  naïve\tCafé!\r\n", "漢字 and 😀", "unbelievably   spaced  "]
BOS, EOS, CLOSE = 257, 256, 258
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
KIMI = {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}, "eos_token": "[EOS]"}
POOLING = Pooling(mode="mean")
BYTES = [bytes([byte]) for byte in range(256)]


def read(folder, pooling=None, **model):
    data, _, eos = read_tokenizer(open_checkpoint(folder), ModelSettings(source=str(folder), **model), pooling)
    return Tokenizer(data, 1000), eos


def refusal(folder, **model):
    with pytest.raises(ModelError) as raised:
        read(folder, **model)
    return str(raised.value)


def write(folder, template=None, **settings):
    backend = byte_tokenizer()
    backend.add_special_tokens(["<bos>", "<close>"])
    if template:
        ids = [("<bos>", BOS), ("<eos>", EOS), ("<close>", CLOSE)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(template, special_tokens=ids)
    backend.save(str(folder / "tokenizer.json"))
    return write_settings(folder, **{"bos_token": "<bos>", "eos_token": {"content": "<eos>"}} | settings)


def write_settings(folder, **settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_tekken(folder, tokens, version="v7", **fields):
    config = {"pattern": GPT2_PATTERN, "default_num_special_tokens": 30, "version": version}
    vocab = [{"rank": rank, "token_bytes": base64.b64encode(token).decode()} for rank, token in enumerate(tokens)]
    # Mistral's files have more tokens than their models use.
    config["default_vocab_size"] = 30 + len(tokens) - 1
    (folder / "tekken.json").write_text(json.dumps({"config": config, "vocab": vocab} | fields))
    return folder


def write_ranks(folder, tokens):
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    return folder


@pytest.mark.parametrize("repo", [SMOL, GPT2, MINI])
def test_a_published_tokenizer_gives_the_ids_of_its_own_file(repo):
    tokenizer, eos = read(real(repo))
    oracle = tokenizers.Tokenizer.from_file(str(real(repo) / "tokenizer.json"))
    oracle.no_padding()
    assert [tokenizer.encode(text) for text in TEXTS] == [oracle.encode(text).ids for text in TEXTS]
    theirs = transformers.AutoTokenizer.from_pretrained(real(repo))
    assert (tokenizer.data.special_tokens, eos) == (theirs.special_tokens_map, {theirs.eos_token_id} - {None})


@pytest.mark.parametrize(
    ("template", "settings", "before", "after"),
    [
        ("<bos> $A", {"add_bos_token": True, "add_eos_token": True}, [BOS], [EOS]),
        ("<bos> $A", {"add_eos_token": True}, [BOS], [EOS]),
        (None, {"add_bos_token": True, "add_eos_token": False}, [BOS], []),
        ("<bos> $A <eos>", {"add_bos_token": False}, [], [EOS]),
        ("<bos> $A <eos>", {"add_eos_token": False}, [BOS], []),
        ("$A <close>", {"add_bos_token": False, "add_eos_token": False}, [], [CLOSE]),
        ("$A <close>", {"add_bos_token": True, "bos_token": None}, [], [CLOSE]),
    ],
)
def test_the_settings_say_which_tokens_surround_a_text(tmp_path, template, settings, before, after):
    tokenizer, _ = read(write(tmp_path, template, **settings), POOLING)
    assert (tokenizer.encode("hi"), tokenizer.start_tokens) == ([*before, *b"hi", *after], before)
    assert tokenizer.encode("hi", add_special_tokens=False) == list(b"hi")


def test_a_prompt_gets_no_eos_token(tmp_path):
    assert read(write(tmp_path, "<bos> $A", add_eos_token=True))[0].encode("hi") == [BOS, *b"hi"]


def test_sentencepiece_adds_no_space_if_the_settings_say_so(tmp_path):
    made = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "▁": 1}, []))
    made.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    made.decoder = tokenizers.decoders.Metaspace()
    made.save(str(tmp_path / "tokenizer.json"))
    assert read(write_settings(tmp_path))[0].encode("a a") == [1, 0, 1, 0]
    assert read(write_settings(tmp_path, add_prefix_space=False))[0].encode("a a") == [0, 1, 0]


def test_other_options_are_honoured_or_refused(tmp_path):
    assert read(write(tmp_path, add_prefix_space=True))[0].encode("hi") == list(b" hi")
    assert "split_special_tokens" in refusal(write(tmp_path, split_special_tokens=True))
    assert "must be true or false" in refusal(write(tmp_path, add_eos_token="false"))
    assert "add </s> to every text" in refusal(write(tmp_path, add_bos_token=True, bos_token="</s>"))
    bert = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "A": 1, "AA": 2}, [("A", "A")], dropout=1.0))
    bert.normalizer = tokenizers.normalizers.BertNormalizer(lowercase=True)
    bert.enable_padding(length=9)
    bert.save(str(tmp_path / "tokenizer.json"))
    assert read(write_settings(tmp_path, do_lower_case=False))[0].encode("AA") == [2]


def test_tokens_that_only_the_settings_declare_keep_their_ids(tmp_path):
    declared = {259: {"content": "<think>", "special": False}, 260: {"content": "<audio>", "special": True}}
    tokenizer, _ = read(write(tmp_path, added_tokens_decoder=declared, additional_special_tokens=["Z", "<none>"]))
    assert (tokenizer.encode("<think><audio>"), tokenizer.special_ids) == ([259, 260], {EOS, BOS, CLOSE, 260, ord("Z")})
    renamed = {"added_tokens_decoder": {CLOSE: {"content": "<turn>"}}}
    assert read(write(tmp_path, **renamed))[0].vocab_size == 259
    assert "<turn> is declared with the id 258" in refusal(write(tmp_path, **renamed, chat_template="<turn>"))


def test_chat_templates_come_from_the_first_place_that_has_them(tmp_path):
    def templates():
        data = read(tmp_path)[0].data
        return data.chat_template, data.tool_template

    (write(tmp_path) / "chat_template.json").write_text('{"chat_template": "processor"}')
    assert templates() == ("processor", None)
    write(tmp_path, chat_template=[{"name": "default", "template": "own"}, {"name": "tool_use", "template": "tools"}])
    assert templates() == ("own", "tools")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates/tool_use.jinja").write_text("tools' file")
    assert templates() == ("own", "tools' file")
    (tmp_path / "chat_template.jinja").write_text("file")
    assert templates() == ("file", "tools' file")


def test_ranks_give_the_tokens_of_the_merges_that_they_were_trained_with(tmp_path):
    oracle = tokenizers.Tokenizer.from_file(str(real(GPT2) / "tokenizer.json"))
    ranked = [bytes(BYTE_OF[letter] for letter in oracle.id_to_token(token)) for token in range(50256)]
    tokenizer, eos = read(write_tekken(tmp_path, [*ranked, b"Steps"]))
    for text in TEXTS:
        assert tokenizer.encode(text) == [1, *(30 + token for token in oracle.encode(text).ids)]
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert (tokenizer.encode("<s>[INST][/SYSTEM_PROMPT]<SPECIAL_29>"), eos) == ([1, 3, 18, 29], {2})


def test_a_tekken_file_names_its_special_tokens_and_gives_way_to_a_tokenizer_json(tmp_path):
    assert "v11 must list its special_tokens" in refusal(write_tekken(tmp_path, [*BYTES, b"ab"], "v11"))
    assert "lacks a token for some byte" in refusal(write_tekken(tmp_path, BYTES))
    listed = [{"rank": rank, "token_str": token} for rank, token in enumerate(["<unk>", "<s>", "</s>", "[ARGS]"])]
    write_tekken(tmp_path, [*BYTES, b"ab"], "v11", special_tokens=listed)
    assert read(tmp_path)[0].encode("[ARGS]a") == [1, 3, 30 + ord("a")]
    assert read(write(tmp_path))[0].encode("a") == [ord("a")]


@pytest.mark.parametrize("trusts_code", [False, True])
def test_kimis_ranks_need_none_of_its_code(tmp_path, trusts_code):
    # These are tiktoken's pieces for Kimi's pattern. The other tokens would be taken if the text were split elsewhere.
    pieces = ["漢字", "Camel", "Case's", " ", "123", "45", " !\n\n"]
    words = ["漢字", "Camel", "Case's", "123", "45", " !\n\n", "字C", "lC", "34", "12345", "CamelCase's"]
    ranked = [*BYTES, *(word.encode() for word in words)]
    declared = {len(ranked) + 1: {"content": "[EOS]", "special": True}, len(ranked) + 5: {"content": "<think>"}}
    write_ranks(write_settings(tmp_path, **KIMI, added_tokens_decoder=declared), ranked)
    tokenizer, eos = read(tmp_path, trust_remote_code=trusts_code)
    assert tokenizer.encode("".join(pieces)) == [ranked.index(piece.encode()) for piece in pieces]
    assert (eos, tokenizer.vocab_size) == ({len(ranked) + 1}, len(ranked) + 256)
    assert tokenizer.decode(tokenizer.encode("<think>a[EOS]"), skip_special_tokens=True) == "<think>a"
    assert "Set model.tokenizer" in refusal(write_settings(tmp_path), trust_remote_code=trusts_code)


def test_a_vocabulary_without_its_merges_is_refused(tmp_path):
    shutil.copy(real(GPT2) / "vocab.json", write_settings(tmp_path, tokenizer_class="GPT2Tokenizer"))
    assert "no merges.txt" in refusal(tmp_path)
