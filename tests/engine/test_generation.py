"""What a request may ask besides plain sampling, on a small model whose tokens are bytes."""

import json
import random
import re
import threading

import pytest
import torch
import transformers

from hotseat_engine import LLM, RequestError, SamplingParams
from hotseat_engine.api.request import Sample
from hotseat_engine.decoding.sampling import batch
from hotseat_engine.decoding.sampling.chain import Chain
from hotseat_engine.decoding.sampling.matcher import Matchers
from hotseat_engine.decoding.sampling.phrases import Phrases
from hotseat_engine.grammars import translate
from tests.support.models import EOS, saying, write_tiny


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, device="cpu")


def run(llm, prompt="Hello", **settings):
    return llm.generate([prompt], SamplingParams(**{"seed": 0, "max_tokens": 60} | settings))[0]


def only(letters):
    return [token for token in range(259) if token not in set(letters.encode())]


@pytest.mark.parametrize("engine", [{}, {"max_num_batched_tokens": 7, "kv_cache_memory_bytes": 140_000}])
def test_prompt_logprobs_are_those_of_transformers_also_when_the_prefix_is_cached(tiny, engine):
    rng, llm = random.Random(0), LLM(tiny, device="cpu", **engine)
    prompts = [[rng.randrange(256) for _ in range(length)] for length in (1, 40, 250)]
    llm.generate(prompts, SamplingParams(max_tokens=1))
    oracle = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    lengths = [0, 5, 5] * 2
    completions = llm.generate(
        prompts * 2, [SamplingParams(max_tokens=n, prompt_logprobs=2, ignore_eos=True) for n in lengths]
    )
    for completion, length in zip(completions, lengths, strict=True):
        first, *rest = completion.prompt_samples
        assert [sample.token for sample in completion.prompt_samples] == completion.prompt_tokens
        assert (first.logprob, len(completion.tokens), completion.finish_reason) == (None, length, "length")
        rows = oracle(torch.tensor([completion.prompt_tokens])).logits[0].log_softmax(-1).detach()
        for row, sample in zip(rows, rest, strict=False):
            assert sample.logprob == pytest.approx(float(row[sample.token]), abs=1e-3)
            assert [value for _, value in sample.top_logprobs] == pytest.approx(row.topk(2).values.tolist(), abs=1e-3)
            assert abs(sample.rank - 1 - (row > row[sample.token]).sum()) <= 1


def test_a_prompt_that_fills_the_context_can_be_scored(llm):
    assert len(run(llm, [1] * 256, max_tokens=0, prompt_logprobs=0).prompt_samples) == 256


@pytest.mark.parametrize(
    ("settings", "text", "stop_reason"),
    [
        ({}, "one. two.", None),
        ({"stop": [". t"]}, "one", ". t"),
        ({"stop": [". t"], "include_stop_str_in_output": True}, "one. t", ". t"),
        ({"stop": ["."], "min_tokens": 4}, "one. two", "."),
        ({"stop_token_ids": [ord(" ")]}, "one.", ord(" ")),
        ({"stop_token_ids": [ord(" ")], "include_stop_str_in_output": True}, "one. ", ord(" ")),
    ],
)
def test_what_ends_an_output(llm, settings, text, stop_reason):
    completion = run(llm, **saying("one. two."), **settings)
    assert (completion.text, completion.finish_reason, completion.stop_reason) == (text, "stop", stop_reason)


def test_min_tokens_holds_off_the_end_and_special_tokens_can_be_shown(llm):
    assert len(run(llm, logit_bias={EOS: 100}, min_tokens=5).tokens) == 6
    endless = {"logit_bias": {EOS: 100}, "ignore_eos": True, "max_tokens": 2}
    shown = ({}, {"skip_special_tokens": False}, {"shown_tokens": [EOS]})
    assert [run(llm, **endless, **each).text for each in shown] == ["", "<eos><eos>", "<eos><eos>"]


def test_a_banned_string_is_taken_back_from_the_token_where_it_began(llm):
    settings = {"temperature": 0, "banned_tokens": only("abcdefgh")}
    free = run(llm, **settings)
    phrase = free.text[10:14]
    start = free.text.index(phrase)
    bound = run(llm, **settings, banned_strings=[phrase.upper()])
    assert (bound.text[:start], len(bound.text)) == (free.text[:start], 60)
    assert phrase not in bound.text
    with_ban = run(llm, **settings, token_ban_ranges=[([ord(phrase[0])], start, 1)])
    assert bound.text[start] == with_ban.text[start] != phrase[0]


@pytest.mark.parametrize("seed", range(6))
def test_banned_strings_never_show_whatever_else_is_asked(llm, seed):
    rng = random.Random(seed)
    phrases = ["".join(rng.choices("abÉ", k=rng.randint(2, 4))) for _ in range(3)]
    grammar = translate("regex", "[abcé]{25}")
    others = rng.choice([{"mirostat_mode": 2}, {"stop": ["ccc"]}, {"logprobs": 1}])
    completion = run(llm, seed=seed, temperature=5, grammar=grammar, banned_strings=phrases, **others)
    assert not any(phrase.lower() in completion.text for phrase in phrases)
    assert re.fullmatch("[abcé]{25}", completion.text) or completion.stop_reason
    assert llm.stats().cache_usage == 0


def test_banned_strings_that_leave_nothing_end_with_an_error(llm):
    with pytest.raises(RequestError, match="no way to go on") as raised:
        run(llm, grammar=translate("regex", "ab"), banned_strings=["ab"])
    assert (raised.value.param, llm.stats().running) == ("banned_strings", 0)


def test_only_tokens_that_may_start_a_banned_string_are_held():
    phrases = Phrases(["Straße", "xé"])
    assert phrases.count_safe([b"a", b"b S", b"tr"]) == 1
    assert phrases.count_safe([b"a", b"b S", b"tx", b"y"]) == 4
    assert phrases.count_safe([b"a", b"x", b"\xc3"]) == 1
    assert phrases.find([b"a", b"b S", b"TRA", b"SSEN"]) == 1
    assert phrases.find([b"a", b"x\xc3", b"\x89"]) == 1


@pytest.mark.parametrize(
    ("kind", "text", "pattern"),
    [
        ("regex", r"[0-9]{3}-(é|😀)", r"[0-9]{3}-(é|😀)"),
        ("choice", json.dumps(["yes", 'n"o']), 'yes|n"o'),
        ("json_schema", '{"enum": [[1], true]}', r"\[\s*1\s*\]|true"),
        ("grammar", 'root ::= "(" root ")" | "x"', r"\(*x\)*"),
        ("grammar", '# a comment\nroot ::= word "ing"\nword ::= [gin]{1,5}', "[gin]{1,5}ing"),
        ("grammar", 'start: "a" NUMBER\nNUMBER: /[0-9]{2}/', "a[0-9]{2}"),
    ],
)
def test_output_matches_its_grammar_even_against_bans(llm, kind, text, pattern):
    grammar = translate(kind, text)
    asked = [
        SamplingParams(seed=seed, temperature=9, grammar=grammar, ignore_eos=True, min_tokens=2) for seed in range(8)
    ]
    completions = llm.generate(["Hello"] * 8, asked)
    assert all(re.fullmatch(pattern, each.text) and each.finish_reason == "stop" for each in completions)
    assert len({each.text for each in completions}) > 1


def test_a_grammar_that_needs_a_token_which_only_the_tokenizer_has_fails_alone(tmp_path):
    folder = write_tiny(tmp_path, vocab_size=257)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    tokenizer.save_pretrained(folder)
    llm = LLM(folder, device="cpu")
    with pytest.raises(RequestError, match="no token that this model has"):
        run(llm, grammar=translate("grammar", "start: <pad>"))
    assert run(llm, stop=["<pad>"], min_tokens=60).finish_reason == "length"


def test_a_fault_in_one_chain_spoils_no_other():
    def chain(tokens):
        return Chain(SamplingParams(temperature=0, dry_multiplier=1), tokens, (), None)

    draws = [batch.Draw(SamplingParams(), 0, 0, chain(tokens)) for tokens in ([1, 1, 1], [1])]
    assert batch.sample(torch.tensor([[0.0, 1.0]] * 2), draws) == [None, Sample(1)]


def test_a_slow_grammar_delays_only_its_own_request(llm, monkeypatch):
    may_go, compile_now = threading.Event(), Matchers.compile
    monkeypatch.setattr(Matchers, "compile", lambda *arguments: may_go.wait(60) and compile_now(*arguments))
    alone = run(llm)
    slow = llm.stream("Hello", SamplingParams(grammar=translate("regex", "ab")))
    llm._engine.add(request := llm._request("Hello", SamplingParams(grammar=translate("regex", "ab"))))
    try:
        assert (run(llm).tokens, llm.stats().waiting) == (alone.tokens, 1)
    finally:
        llm._engine.abort(request.id)
        may_go.set()
    assert "".join(delta.text for delta in slow) == "ab"


def test_a_mask_that_never_comes_fails_its_request(llm, monkeypatch):
    may_go = threading.Event()
    monkeypatch.setattr(Matchers, "compile", lambda *arguments: may_go.wait(60))
    monkeypatch.setattr("hotseat_engine.decoding.generation._MAX_MASK_SECONDS", 0.05)
    try:
        with pytest.raises(RequestError, match=r"The grammar gave no next token within 0\.05 s"):
            run(llm, grammar=translate("regex", "ab"))
    finally:
        may_go.set()
    assert llm.stats().waiting == 0


def test_no_request_changes_the_output_of_another(llm):
    kinds = [
        {},
        {"dry_multiplier": 1, "min_p": 0.05},
        {"grammar": translate("regex", "[a-z]{30}"), "priority": 1},
        {"banned_strings": ["ab"], "banned_tokens": only("abc"), "priority": -1},
        {"prompt_logprobs": 1, "mirostat_mode": 1},
    ]
    asked = [SamplingParams(seed=1, max_tokens=40, logprobs=1, **kind) for kind in kinds]
    alone = [llm.generate(["Hello there" * 3], params)[0].samples for params in asked]
    assert [each.samples for each in llm.generate(["Hello there" * 3] * 5, asked)] == alone


def test_defaults_and_bad_words_are_read_and_unusable_ones_left_out(tmp_path):
    folder = write_tiny(tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"bad_words_ids": [[1], [2, 3], [], [9999], "x"]}))
    defaults = {"temperature": 0.6, "top_k": 20, "top_p": 7, "min_p": "a", "max_new_tokens": 9}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    prepared = LLM(folder, device="cpu")._prepared
    assert prepared.sampling_defaults == {"temperature": 0.6, "top_k": 20, "max_tokens": 9}
    assert prepared.bad_words == [[1], [2, 3]]
