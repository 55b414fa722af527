"""What the APIs do with a real model's answers and vocabulary. Their shapes are tested on the tiny model."""

from typing import Literal

import pydantic
import pytest
import transformers

from tests.support.models import SMOL, real

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = {"prompt": "1, 2, 3,", "temperature": 0}


class Capital(pydantic.BaseModel):
    city: Literal["Rome", "Paris"]


@pytest.fixture(scope="module")
def smol(empty):
    real(SMOL)
    settings = {"model": SMOL, "served_model_name": "smol", "max_model_len": 4096}
    assert empty.http.post("/v1/model/load", json=settings).is_success
    return empty


def complete(smol, **fields):
    return smol.openai.completions.create(model="smol", **COUNTING | fields)


def generate(smol, **fields):
    response = smol.http.post("/api/v1/generate", json=fields)
    assert response.status_code == 200, response.text
    return response.json()["results"][0]


def test_a_chat_is_answered_and_its_last_message_can_be_continued(smol):
    def chat(messages, **fields):
        return smol.openai.chat.completions.create(model=SMOL, messages=messages, temperature=0, extra_body=fields)

    (choice,) = chat(QUESTION).choices
    assert ("Paris" in choice.message.content, choice.finish_reason) == (True, "stop")
    begun = [*QUESTION, {"role": "assistant", "content": "It is, of course,"}]
    assert chat(begun, continue_final_message=True, max_tokens=1).choices[0].message.content == " Paris"


@pytest.mark.parametrize("starts_answer", [True, False])
def test_a_chat_is_tokenized_as_transformers_does_it(smol, starts_answer):
    oracle = transformers.AutoTokenizer.from_pretrained(real(SMOL))
    body = {"messages": QUESTION, "add_generation_prompt": starts_answer, "return_token_strs": True}
    chat = smol.http.post("/tokenize", json=body).json()
    assert chat["tokens"] == oracle.apply_chat_template(QUESTION, add_generation_prompt=starts_answer)["input_ids"]
    assert chat["token_strs"] == oracle.convert_ids_to_tokens(chat["tokens"])


def test_text_offsets_follow_tokens_of_any_length(smol):
    (choice,) = complete(smol, prompt="The capital of France is", echo=True, logprobs=1, max_tokens=1).choices
    assert (choice.text, choice.logprobs.text_offset) == ("The capital of France is Paris", [0, 3, 11, 14, 21, 24])
    assert choice.logprobs.token_logprobs[-1] == max(choice.logprobs.top_logprobs[-1].values())


def test_overflow_keeps_the_memory_and_the_end_of_the_prompt(smol):
    fields = {"memory": "The password is zebra.\n", "prompt": "It rains. " * 30_000 + "\nThe password is"}
    result = generate(smol, **fields, max_context_length=64, max_length=3, temperature=0)
    assert (result["prompt_tokens"], result["text"].startswith(" zebra")) == (61, True)


def test_status_and_log_name_the_revision_and_the_back_end(smol):
    status = smol.status()
    assert status["serving"] == status["wanted"] | {"source": SMOL, "commit": real(SMOL).name}
    assert (status["phase"], status["error"]) == ("Serving", None)
    assert status["backend"] == {"cpu": "cpu", "cuda": "triton"}[status["device"]]
    assert f"kernel back end {status['backend']}" in smol.log
    assert "Loading: 257 MiB of 257 MiB" in smol.log
    assert [smol.http.get(path).status_code for path in ("/health", "/ready")] == [200, 200]


def test_a_stop_string_that_spans_tokens(smol):
    (choice,) = complete(smol, stop=["", "5, 6"]).choices
    assert (choice.text, choice.finish_reason) == (" 4, ", "stop")
    assert "".join(chunk.choices[0].text for chunk in complete(smol, stop="5, 6", stream=True)) == " 4, "


def test_a_beam_ends_at_a_stop_string(smol):
    beams = {"use_beam_search": True, "length_penalty": 0}
    (stopped,) = complete(
        smol, prompt="The capital of France is", best_of=3, max_tokens=7, stop=".", extra_body=beams
    ).choices
    assert (stopped.text, stopped.stop_reason) == (" Paris", ".")


def test_structured_output_leaves_the_choice_to_the_model(smol):
    answer = smol.openai.chat.completions.parse(model="smol", messages=QUESTION, response_format=Capital, temperature=0)
    assert answer.choices[0].message.parsed.city == "Paris"


def test_memory_and_prompt_that_fit_are_one_text_and_a_tag_can_be_a_stop(smol):
    memory, prompt = "You are a pirate.\n", "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
    asked = {"temperature": 0, "max_length": 5}
    assert generate(smol, memory=memory, prompt=prompt, **asked) == generate(smol, prompt=memory + prompt, **asked)
    result = generate(smol, prompt="a", stop_sequence=["<|im_start|>"], logit_bias={"1": 100}, **asked)
    assert (result["finish_reason"], result["completion_tokens"]) == ("stop", 1)


def test_default_bad_words_are_brackets_and_the_end(smol):
    fields = {"prompt": "numbers = [1, 2, 3", "temperature": 0, "max_length": 4, "logit_bias": {"77": 50, "2": 100}}
    assert generate(smol, **fields) | {"text": "", "finish_reason": "stop"} == generate(smol, **fields)
    assert generate(smol, **fields, use_default_badwordsids=True, ban_eos_token=True)["text"] == "]]]]"
    result = generate(smol, **fields, use_default_badwordsids=True)
    assert (result["completion_tokens"], set(result["text"]) & set("[]")) == (4, set())


def test_banned_strings_and_grammar(smol):
    fields = {"prompt": "The capital of France is", "temperature": 0, "max_length": 8}
    assert "Paris" in generate(smol, **fields)["text"]
    assert "ari" not in generate(smol, **fields, banned_tokens=["ARI"])["text"]
    assert generate(smol, **COUNTING, max_length=9, banned_strings=["5, 6"])["text"].startswith(" 4, ")
    assert "5, 6" not in generate(smol, **COUNTING, max_length=12, banned_strings=["5, 6"])["text"]
    assert generate(smol, **fields, grammar='root ::= " " ("Lyon" | "Nice")')["text"] in (" Lyon", " Nice")
    assert generate(smol, **fields, grammar='{"const": 5}')["text"] == "5"
