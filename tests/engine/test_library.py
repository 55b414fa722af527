import json
import shutil
import subprocess
import sys

import pytest

from hotseat_engine import LLM, RequestError, SamplingParams
from hotseat_engine.execution.runner import Runner
from hotseat_spec.manifest import SpecError

GREEDY = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True)


@pytest.fixture
def llm(tiny):
    return LLM(tiny)


def test_a_seed_repeats_and_no_seed_does_not(llm):
    def tokens(seed):
        return llm.generate(["a"], SamplingParams(seed=seed, max_tokens=30, ignore_eos=True))[0].tokens

    assert tokens(1) == tokens(1) != tokens(2)
    assert tokens(None) != tokens(None)


def test_any_of_the_models_eos_tokens_ends_the_text_and_is_not_shown(llm, tiny, tmp_path):
    whole = llm.generate(["Hello"], GREEDY)[0]
    place, eos = next((i, token) for i, token in enumerate(whole.tokens) if 32 < token < 127)
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [258, eos]}))
    stopped, ignored = LLM(folder).generate(["Hello"] * 2, [SamplingParams(temperature=0), GREEDY])
    assert (stopped.tokens, stopped.finish_reason) == (whole.tokens[: place + 1], "stop")
    assert stopped.text == whole.text.partition(chr(eos))[0]
    assert (ignored.text, ignored.finish_reason) == (whole.text, "length")


def test_with_no_max_tokens_the_context_is_the_limit(tiny):
    (completion,) = LLM(tiny, max_model_len=40).generate([[1] * 30], SamplingParams(ignore_eos=True))
    assert (len(completion.tokens), completion.finish_reason) == (10, "length")


def test_chat_uses_the_template_or_the_one_given(llm, tiny):
    messages = [{"role": "user", "content": "Hi"}]
    assert bytes(llm.chat(messages, GREEDY).prompt_tokens) == b"[user]Hi[assistant]"
    assert bytes(LLM(tiny, chat_template="{{ messages[0].content }}?").chat(messages, GREEDY).prompt_tokens) == b"Hi?"


def test_streams_share_steps_and_closing_one_frees_its_blocks(llm):
    expected = llm.generate(["one"], GREEDY)[0]
    kept, dropped = llm.stream("one", GREEDY), llm.stream("two", GREEDY)
    first = next(kept)
    next(dropped)
    assert llm.stats().running == 2
    dropped.close()
    assert llm.stats().running == 1
    assert "".join(delta.text for delta in [first, *kept]) == expected.text
    assert llm.stats().cache_usage == 0


def test_an_interrupted_step_leaves_no_empty_block_in_the_prefix_cache(llm, tiny, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runner, "run", interrupt)
        llm.generate(["x" * 50], GREEDY)
    assert llm.generate(["x" * 50], GREEDY) == LLM(tiny).generate(["x" * 50], GREEDY)


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        (["fine", ""], "The prompt is empty"),
        ([[259]], "Token id 259 in prompt is not among"),
        ([[-1]], "Token id -1 in prompt is not among"),
        ([[1] * 237], "context length is 256 tokens, but the prompt has 237 and max_tokens is 20"),
        ("text", "takes a list of prompts"),
    ],
)
def test_a_bad_prompt_is_refused_before_anything_runs(llm, prompts, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompts, GREEDY)
    assert llm.stats().prompt_tokens == llm.stats().waiting == 0


def test_a_misspelt_setting_is_an_error(tiny):
    with pytest.raises(SpecError, match="max_num_seq is not a known field"):
        LLM(tiny, max_num_seq=1)


def test_the_http_process_imports_no_torch_even_to_render_a_chat():
    code = (
        "import sys, hotseat_server.cli.serve, hotseat_engine.scheduling.scheduler\n"
        "from hotseat_engine.tokenization.tokenizer import TokenizerData, render_chat\n"
        "print(render_chat(TokenizerData('', '{{ messages[0].role }}', {}), [{'role': 'user'}]))\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["user", "False"]
