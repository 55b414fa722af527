"""How a batch file is cut into requests, and which of them are refused."""

import json
import tracemalloc

import pytest

from hotseat_server.batch import pieces
from hotseat_server.batch.errors import BatchError
from hotseat_server.batch.ledger import Ledger
from hotseat_server.batch.requests import read_request
from tests.support.batch import jsonl, request

REQUESTS = [request("a", prompt='é 😀 \u2028 \x85 ]}, "[{" \\'), request("b"), request("c", stop=["\n", "]"])]
CLEAN = jsonl(*REQUESTS)
ARRAY = json.dumps(REQUESTS, ensure_ascii=False, indent=2)


def read(content, size=1 << 16):
    content = content.encode() if isinstance(content, str) else content
    ledger = Ledger()
    for piece in pieces.split(content[at : at + size] for at in range(0, len(content), size)):
        ledger.add(read_request(piece))
    return list(ledger.remaining())


FORMS = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "blank lines": "\n \n" + CLEAN.replace("\n", "\n\t\n\n"),
    "no last newline": CLEAN[:-1],
    "joined files": b"".join(jsonl(each).encode("utf-8-sig") for each in REQUESTS),
    "escapes": jsonl(*map(json.dumps, REQUESTS)),
    "array": ARRAY,
    "array on a line": json.dumps(REQUESTS),
    "array from PowerShell": ARRAY.replace("\n", "\r\n").encode("utf-16"),
    "array with a last comma": "[" + CLEAN.replace("\n", ",\n") + "]",
    "jq": "\n".join(json.dumps(each, indent=2) for each in REQUESTS),
}


@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_save_them_give_the_same_requests(form, monkeypatch):
    clean = read(CLEAN)
    assert [json.loads(each.body) for each in clean] == [each["body"] for each in REQUESTS]
    # So that chunks end within characters, strings and line ends.
    monkeypatch.setattr(pieces, "_START_CHARACTERS", 8)
    for size in (5, 7, 64, 1 << 16):
        found = read(FORMS[form], size)
        assert [each._replace(line=0, item=0) for each in found] == [each._replace(line=0, item=0) for each in clean]


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ('{"custom_id": "x", "url": "/v1/comp', "invalid_json", "Unterminated string starting at character 27"),
        ("{", "invalid_json", "not valid JSON"),
        ("[1, 2]", "invalid_request", "must be a JSON object"),
        ("[oops", "invalid_json", "not valid JSON"),
        pytest.param('{"a":' * 100_000, "invalid_json", "nested too deeply", id="deep"),
        ('{"customId": "x"}', "invalid_request", "custom_id is required. Is 'customId' meant"),
        (request(7), "invalid_request", "custom_id must be a string"),
        (json.dumps(request("\ud800")), "invalid_request", "whole characters"),
        (request("x") | {"method": "GET"}, "invalid_request", 'method must be POST, not "GET"'),
        (request("x", url="/v1/model/load"), "invalid_url", "/v1/embeddings, not"),
        (request("x", url=["/v1/completions"]), "invalid_url", "url must be"),
        (request("x") | {"body": "{}"}, "invalid_request", "body must be a JSON object"),
        (request("x", stream=True), "stream_not_supported", "cannot stream"),
        (request("x", stream="true"), "stream_not_supported", "cannot stream"),
    ],
)
def test_a_bad_first_line_costs_only_itself(line, code, words):
    bad, *rest = read(jsonl(line) + CLEAN)
    assert (bad.line, bad.code) == (1, code)
    assert words in bad.problem
    assert [(each.line, each.code) for each in rest] == [(2, None), (3, None), (4, None)]


@pytest.mark.parametrize(("encoding", "bad"), [("utf-8", b"\xe9"), ("utf-16-le", b"\x00\xd8")])
def test_bad_bytes_fail_their_line_which_keeps_its_custom_id(encoding, bad):
    found = read(CLEAN.encode(encoding).replace("After b".encode(encoding), bad + "!".encode(encoding)))
    assert [(each.custom_id, each.code) for each in found] == [("a", None), ("b", "invalid_encoding"), ("c", None)]


def test_log_lines_before_the_requests_do_not_make_an_array():
    codes = [each.code for each in read("[INFO] Started\n[2026-01-02 10:00] Writing\n" + CLEAN)]
    assert codes == ["invalid_json"] * 2 + [None] * 3


def test_large_lines_are_refused_and_the_next_is_read(monkeypatch):
    for module in ("pieces", "requests"):
        monkeypatch.setattr(f"hotseat_server.batch.{module}.MAX_CHARACTERS", 4000)
    monkeypatch.setattr("hotseat_server.batch.requests.MAX_BODY_BYTES", 1000)
    found = read(jsonl(request("x", prompt="x" * 2000), request("y", prompt="y" * 200_000), request("z")), 512)
    assert [(each.line, each.code) for each in found] == [(1, "request_too_large"), (2, "request_too_large"), (3, None)]


def test_each_repeat_is_refused_and_has_an_id_of_its_own():
    found = read(jsonl(request("a"), "", request("a"), request("a"), "oops", "oops"))
    assert [each.code for each in found] == [None, *["duplicate_custom_id"] * 2, *["invalid_json"] * 2]
    assert (found[1].line, found[1].problem) == (3, "The custom_id 'a' is already used on line 1.")
    assert len({each.id for each in found}) == 5


def test_a_bad_item_of_an_array_costs_only_itself():
    found = read(f'[{json.dumps(request("a"))},\n{{"custom_id": oops}}, 7,\n{json.dumps(request("b"))}]')
    assert [(each.place, each.code) for each in found] == [
        ("line 1, item 1", None),
        ("line 2, item 2", "invalid_json"),
        ("line 2, item 3", "invalid_request"),
        ("line 3, item 4", None),
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [(ARRAY[:-1], "not closed"), (ARRAY[:40], "on line 2 never ends"), (ARRAY + "\n" + CLEAN, "there is more on line")],
    ids=["unclosed", "cut", "more"],
)
def test_an_array_whose_items_cannot_be_counted_is_refused_whole(content, words):
    with pytest.raises(BatchError, match=words):
        read(content)


@pytest.mark.parametrize(("start", "end", "last"), [(b"", b"\n", b""), (b"[", b",", b"]")], ids=["lines", "array"])
def test_the_file_is_never_held_whole(start, end, last):
    def chunks():
        yield start + b"    "
        for number in range(400):
            yield json.dumps(request(str(number), prompt="x" * 20_000)).encode() + end
        yield last

    ledger = Ledger()
    tracemalloc.start()
    try:
        for piece in pieces.split(chunks()):
            ledger.add(read_request(piece))
        assert sum(each.code is None for each in ledger.remaining()) == 400
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
