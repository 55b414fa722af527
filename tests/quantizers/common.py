"""Quantizes models with a maker's tool on request, so that the tool is imported only once.

Each line of standard input is the JSON list [SOURCE, RECIPE, FOLDER]. FOLDER/quantized then gets the tool's checkpoint,
and FOLDER/plain the floats that the tool reads back from it. The answer is a line of standard output, with
ANSWER and then null or the failure in JSON. The tools print other lines.
"""

import json
import shutil
import sys
import traceback
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

TEXTS = [
    "The ferry leaves at seven, so pack the night before and set two alarms. Tickets are sold on board.",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([3, 4, 8]))  # prints 5.0",
]
"""To calibrate on. How good the quantized model is does not matter here."""


def serve(quantize):
    """`quantize` saves the checkpoint, and returns its weights as floats."""
    for line in sys.stdin:
        source, recipe, folder = json.loads(line)
        failure = None
        try:
            write(quantize, Path(source), recipe, Path(folder))
        except Exception:
            failure = traceback.format_exc()
        print(f"\nANSWER {json.dumps(failure)}", flush=True)


@torch.no_grad()
def write(quantize, source, recipe, folder):
    tokenizer = AutoTokenizer.from_pretrained(source)
    floats = quantize(AutoModelForCausalLM.from_pretrained(source), tokenizer, recipe, folder / "quantized")
    tokenizer.save_pretrained(folder / "quantized")
    (folder / "plain").mkdir()
    shutil.copy(source / "config.json", folder / "plain")
    save_file({name: each.contiguous().clone() for name, each in floats.items()}, folder / "plain/model.safetensors")
