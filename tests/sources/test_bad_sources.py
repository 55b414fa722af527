"""What is no source gets a sentence wherever one is taken, and no host that it names is asked."""

import pytest

from hotseat_engine import LLM, ModelError
from hotseat_engine.loading.sources.locate import model_name
from hotseat_server.cli.arguments import make_parser
from hotseat_server.cli.check import run
from hotseat_server.hosting.catalog import read_catalog
from hotseat_spec.manifest import SpecError
from tests.support.models import refusal
from tests.support.server import manifest

BAD = [
    ("https://huggingface.co/org/model", "write org/model."),
    ("https://huggingface.co/org/model/tree/v2?x=1", "write org/model, and give v2 as its revision"),
    ("hf.co/org/model", "write org/model."),
    ("hf://org/model", "write org/model."),
    ("org/model:v2", "write org/model, and give v2 as its revision"),
    ("HUB/org/tiny", "is not a hub id, a folder"),
    ("a\0b/c", r"'a\x00b/c' is not a hub id"),
    ("s3://models/a\0", "is not a hub id"),
    ("a" * 5000, "cannot be a folder"),
    ("/" + "a" * 5000, "cannot be a folder"),
    ("~nobody-of-this-name/model", "cannot be a folder"),
]


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, device="cpu")


def test_a_bad_source_is_refused_in_a_sentence_everywhere(hub, llm, tiny, tmp_path, capsys):
    for written, words in BAD:
        source = written.replace("HUB", hub.url)
        with pytest.raises(SpecError) as in_catalog:
            read_catalog([source], {}, False)
        with pytest.raises(ModelError) as as_adapter:
            llm.load_adapter("a", source)
        (tmp_path / "chat.yaml").write_text(manifest(tiny, {"tokenizer": source}))
        with pytest.raises(SystemExit):
            run(make_parser().parse_args(["check", str(tmp_path / "chat.yaml")]))
        said = [in_catalog.value, as_adapter.value, refusal(source), refusal(tiny, tokenizer=source)]
        assert all(words in str(each) and len(str(each)) < 500 for each in said), said
        # To a check, an absolute path that is not here may be in the pods.
        assert words in capsys.readouterr().out or source.startswith("/")
        assert model_name(source)
    assert not hub.requests


def test_a_bad_source_is_found_before_the_tokenizer_is_fetched(hub):
    assert "write org/model" in refusal("hf://org/model", tokenizer="org/tiny")
    assert not hub.requests


@pytest.mark.parametrize("revision", ["a\0b", "a" * 5000], ids=["NUL", "long"])
def test_a_revision_that_cannot_be_one_is_no_outage(hub, revision):
    assert refusal("org/tiny", revision=revision).startswith("ModelNotFound: ")


def test_a_urls_password_is_not_repeated(hub):
    assert "secret" not in refusal(hub.url.replace("://", "://me:secret@") + "/model?token=secret")


def test_a_folder_may_be_named_like_a_mistake(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "org").mkdir()
    (tmp_path / "org/model:v2").symlink_to(tiny)
    assert list(read_catalog(["org/model:v2"], {}, False)) == ["model:v2"]


def test_the_catalog_refuses_an_empty_entry_and_warns_of_a_missing_folder(tmp_path, caplog):
    with pytest.raises(SpecError, match="'' is not a hub id"):
        read_catalog([""], {}, False)
    assert list(read_catalog([str(tmp_path / "later")], {}, False)) == ["later"]
    assert "later in --models does not exist" in caplog.text
