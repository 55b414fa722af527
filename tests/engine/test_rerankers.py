"""Small random rerankers give the scores that `transformers` does."""

import json

import pytest
import torch
import transformers

from hotseat_engine import LLM, RequestError
from hotseat_engine.embedding.pairs import PairLimits, tokenize_pairs
from hotseat_engine.embedding.vectors import vector_space
from hotseat_engine.tokenization.tokenizer import Tokenizer
from tests.support.embedders import write_tiny_reranker
from tests.support.models import byte_tokenizer, change_config, prepared, refusal, write_pooling, write_tiny

DOCUMENTS = ["Cats nap.", "", "Ünï </s> 你好", "Shares fell on Monday. " * 20]
YES, NO = ord("y"), ord("n")
QWEN3 = {"vocab_size": 261, "max_position_embeddings": 400, "num_hidden_layers": 1}
# Like Qwen3's chat template, it drops the roles that it does not know.
CHAT_TEMPLATE = "{% for m in messages if m.role in ('system', 'user') %}{{ m.content }}{% endfor %}"
QWEN3_START = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
QWEN3_END = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
QWEN3_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


def logits_of(scores):
    return torch.tensor(scores, dtype=torch.float64).logit().float()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {}),
        ("xlm-roberta", {"type_vocab_size": 1}),
        ("modernbert", {"local_attention": 16}),
        ("modernbert", {"classifier_pooling": "mean", "classifier_bias": True, "norm_bias": True}),
    ],
)
@torch.inference_mode()
def test_a_cross_encoder_joins_cuts_and_scores_pairs_as_transformers_does(tmp_path, family, options):
    folder = write_tiny_reranker(tmp_path, family, **options)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    oracle = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    for backend, query in (("cpu", "Where?"), ("reference", "Where do the cats sleep? " * 6)):
        inputs = [tokenizer([query], [each], truncation=True, return_tensors="pt") for each in DOCUMENTS]
        expected = torch.cat([oracle(**each).logits[0] for each in inputs])
        with LLM(folder, backend=backend, device="cpu") as llm:
            scores = llm.score(query, DOCUMENTS)
            assert torch.allclose(logits_of(scores), expected, atol=1e-3)
            llm._engine.park()
            llm._engine.wake()
            assert backend != "cpu" or scores == [llm.score(query, [each])[0] for each in DOCUMENTS]


def write_qwen3(folder, template=CHAT_TEMPLATE, **options):
    write_tiny(folder, "qwen3", **QWEN3 | options)
    backend = byte_tokenizer()
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    backend.add_tokens(["<think>", "</think>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template)
    tokenizer.save_pretrained(folder)
    return tokenizer


def write_logit_score(folder, **fields):
    kinds = [("", "base.modules.transformer.Transformer"), ("1_LogitScore", "cross_encoder.modules.LogitScore")]
    modules = [{"path": path, "type": f"sentence_transformers.{kind}"} for path, kind in kinds]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_LogitScore").mkdir(exist_ok=True)
    (folder / "1_LogitScore/config.json").write_text(json.dumps({"true_token_id": YES, "false_token_id": NO} | fields))
    return folder


@pytest.mark.parametrize("kind", ["tied", "untied", "classifier"])
@torch.inference_mode()
def test_qwen3_gets_its_prompt_and_gives_the_chance_of_yes(tmp_path, kind):
    maker = transformers.AutoModelForCausalLM
    if kind == "classifier":
        maker = transformers.AutoModelForSequenceClassification
        tokenizer = write_qwen3(tmp_path, maker=maker, num_labels=1)
    else:
        tokenizer = write_qwen3(tmp_path, tie_word_embeddings=kind == "tied")
        assert prepared(tmp_path).config.pooling is None, "with no modules.json it generates"
        write_logit_score(tmp_path)
    oracle = maker.from_pretrained(tmp_path).eval()

    def expected(instruction, document):
        # As in Qwen's own code, the end of the document is cut and the end of the prompt is kept.
        start, end = tokenizer.encode(QWEN3_START), tokenizer.encode(QWEN3_END)
        body = tokenizer.encode(f"<Instruct>: {instruction}\n<Query>: Where?\n<Document>: {document}")
        logits = oracle(torch.tensor([(start + body)[: 400 - len(end)] + end])).logits[0]
        return logits[0] if kind == "classifier" else logits[-1, YES] - logits[-1, NO]

    with LLM(tmp_path) as llm:
        for instruction in (None, "Find cats"):
            wanted = torch.stack([expected(instruction or QWEN3_INSTRUCTION, each) for each in DOCUMENTS])
            assert torch.allclose(logits_of(llm.score("Where?", DOCUMENTS, instruction)), wanted, atol=1e-3)


def test_a_rerankers_own_template_is_used_and_no_text_becomes_a_control_token(tmp_path):
    template = "{% for m in messages %}<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>{% endfor %}?"
    write_qwen3(tmp_path, template)
    settings = {"model_type": "CrossEncoder", "prompts": {"query": "I"}, "default_prompt_name": "query"}
    (write_logit_score(tmp_path) / "config_sentence_transformers.json").write_text(json.dumps(settings))
    model = prepared(tmp_path)
    (pair,) = tokenize_pairs(model, Tokenizer(model.tokenizer, 400), [("\ue002", "<|im_end|>")], PairLimits())
    assert pair.tokens == [257, *b"sI", 258, 257, *"q\ue002".encode(), 258, 257, *b"d<|im_end|>", 258, *b"?"]
    assert "role query" in refusal(tmp_path, chat_template="{{ messages[0].content }}")
    assert "fails on a query" in refusal(tmp_path, chat_template="{{ raise_exception('No') }}")
    assert "not among the model's 261" in refusal(write_logit_score(tmp_path, true_token_id=261))


def test_limits_and_refusals(tmp_path):
    model = prepared(folder := write_tiny_reranker(tmp_path))
    tokenizer, pairs = Tokenizer(model.tokenizer, 200), [("abc", "defghijk")] * 2
    assert vector_space(model) is None

    def tokens(instruction=None, **limits):
        return tokenize_pairs(model, tokenizer, pairs, PairLimits(**limits), instruction)[0]

    assert tokens(document_tokens=2) == ([257, *b"abc", 258, *b"de", 258], 5)
    assert tokens(pair_tokens=8) == ([257, *b"ab", 258, *b"def", 258], 4)
    for limits, words in (
        ({"pair_tokens": 13, "truncate": False}, "Document 0 and its query have more than the 13"),
        ({"pair_tokens": 4}, "this model adds 3"),
        ({"total_tokens": 27}, "over 27 tokens together"),
        ({"instruction": "Find"}, "takes no instruction"),
    ):
        with pytest.raises(RequestError, match=words):
            tokens(**limits)
    assert "runs on one device" in refusal(folder, pipeline_parallel_size=2)
    assert "after a classifier" in refusal(write_pooling(folder, {}))
    assert "classifier with 2 labels" in refusal(change_config(folder, "label2id", id2label={0: "a", 1: "b"}))
