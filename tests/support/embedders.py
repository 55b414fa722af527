"""Embedding models and rerankers for tests."""

from pathlib import Path

import tokenizers
import transformers

from tests.support.models import byte_tokenizer, write_tiny

MINI = "sentence-transformers/all-MiniLM-L6-v2"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"
MPNET = "sentence-transformers/all-mpnet-base-v2"


def write_tiny_embedder(folder: Path, seed=0):
    """A small random Llama that pools by its last token, and does not normalise."""
    write_tiny(folder, seed=seed)
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_lasttoken": true}')
    (folder / "modules.json").write_text(
        '[{"type": "sentence_transformers.models.Transformer", "path": ""},'
        ' {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"}]'
    )
    return folder


def write_pair_tokenizer(folder: Path, has_types=True):
    """A byte for each token, with the special tokens of BERT or else those of RoBERTa."""
    backend = byte_tokenizer()
    backend.add_special_tokens(["<s>", "</s>"])
    pair = "<s> $A </s> $B:1 </s>:1" if has_types else "<s> $A </s> </s> $B </s>"
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>", pair=pair, special_tokens=[("<s>", 257), ("</s>", 258)]
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="<eos>", sep_token="</s>", model_input_names=names, model_max_length=200
    )
    (folder / "chat_template.jinja").unlink(missing_ok=True)
    tokenizer.save_pretrained(folder)


def write_tiny_reranker(folder: Path, family="bert", **options):
    write_tiny(folder, family, maker=transformers.AutoModelForSequenceClassification, **{"num_labels": 1} | options)
    write_pair_tokenizer(folder, has_types=family == "bert")
    return folder
