"""The checks that every family must pass against `transformers`. A test file in tests/engine needs only:

    TestFamilies = family_tests({"small": Variant("llama", LLAMA), "biased": Variant("llama", LLAMA | {...})})

HOTSEAT_TEST_BACKEND=reference runs them on that back end, for a layer whose kernels are not written yet.
"""

import asyncio
import contextlib
import copy
import io
import json
import os
import random
import re
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from msgspec.structs import replace

from hotseat_engine import LLM, SamplingParams
from hotseat_engine.spec.cache_plan import CachePlan
from hotseat_engine.spec.prepared import no_progress
from tests.support.models import EOS, change_weights, greedy, prepared, write_tokenizer

BACKEND = os.environ.get("HOTSEAT_TEST_BACKEND", "cpu")
TOLERANCE = 2e-3
"""In logprobs. Both sides compute in float32, so this is a tenth of what a family is allowed."""
_TOKENS = {"vocab_size": 259, "eos_token_id": EOS, "bos_token_id": EOS, "pad_token_id": None}
_CONTEXT = 112
_FLOAT32 = ("A_log", "linear_attn.norm.weight", "e_score_correction_bias")
"""Published checkpoints have these in float32, among tensors of bfloat16."""


def random_tokens(length, seed=0):
    return random.Random(f"{length} {seed}").choices(range(256), k=length)


PROMPTS = [random_tokens(length) for length in (1, 19, 70)]


@dataclass(frozen=True)
class Variant:
    model_type: str
    fields: Mapping
    """As the published config.json has them, with small sizes. With a text_config, the model has its towers too."""
    publish: Callable[[dict], None] = lambda tensors: None
    """Changes what `transformers` saved, in place, to the published tensors."""
    published_fields: Mapping = field(default_factory=dict)
    """These go into config.json, but `transformers` does not see them."""
    adjust: Callable[[str, torch.Tensor], object] = lambda name, weight: None
    """Changes a random parameter or buffer in place, before `transformers` runs or saves it."""
    original_format: bool = True
    """If not, the tensors are saved as `transformers` holds them, which for experts is stacked."""
    no_lora: str = r"\.experts\."
    """A pattern for the linear layers that take no LoRA."""
    tensor_size: int = 2
    seed: int = 0

    def write(self, folder: Path) -> "RandomModel":
        return RandomModel(self, folder)


def _as_stored(name, weight):
    return weight if name.endswith(_FLOAT32) else weight.bfloat16()


class _RefusingTies(torch.overrides.TorchFunctionMode):
    """Where a router's choice is nearly a tie, rounding decides it, and a test would pass only on some machines."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function in (torch.topk, torch.Tensor.topk) and (k := result[0].shape[-1]) < args[0].shape[-1]:
            last, rejected = args[0].topk(k + 1).values[..., -2:].unbind(-1)
            assert not (last - rejected < 5e-6 * last.abs()).any(), "Routing is near a tie. Give another seed."
        return result


class RandomModel:
    """A checkpoint in `folder`, and the `transformers` model that it was saved from."""

    def __init__(self, variant: Variant, folder: Path):
        self.variant, self.folder, self._rows = variant, folder, {}
        fields = {"model_type": variant.model_type, **variant.fields}
        if has_towers := "text_config" in fields:
            fields["text_config"] = _TOKENS | fields["text_config"]
        else:
            fields = _TOKENS | fields
        maker = transformers.AutoModelForImageTextToText if has_towers else transformers.AutoModelForCausalLM
        config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
        with torch.random.fork_rng():
            torch.manual_seed(variant.seed)
            self.oracle = maker.from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
            self._randomize()
        self.oracle.save_pretrained(folder, save_original_format=variant.original_format)
        change_weights(folder, self._publish)
        fields |= {"architectures": [type(self.oracle).__name__], **variant.published_fields}
        (folder / "config.json").write_text(json.dumps(fields))
        write_tokenizer(folder)

    def _randomize(self):
        """Far larger than a fresh model's, and biases, norms and buffers too, so that a wrong detail shows."""
        for name, weight in self.oracle.state_dict().items():
            if weight.is_floating_point():
                noise = torch.randn(weight.shape)
                weight.copy_(noise * 1.5 * weight.shape[-1] ** -0.5 if weight.ndim > 1 else weight + noise / 4)
                self.variant.adjust(name, weight)
                weight.copy_(_as_stored(name, weight))

    def _publish(self, tensors):
        tensors.update({name: _as_stored(name, each) for name, each in tensors.items() if each.is_floating_point()})
        self.variant.publish(tensors)

    def llm(self, **settings):
        settings = {"backend": BACKEND, "dtype": "float32", "max_model_len": _CONTEXT, "cpu_threads": 1} | settings
        return LLM(self.folder, device="auto" if settings["backend"] == "triton" else "cpu", **settings)

    def expected(self, tokens, oracle=None):
        """The logprobs after each of the tokens."""
        key = (tuple(tokens), oracle)
        if key not in self._rows:
            with torch.no_grad(), _RefusingTies():
                logits = (oracle or self.oracle)(input_ids=torch.tensor([tokens]), use_cache=False).logits
            self._rows[key] = logits[0].log_softmax(-1).tolist()
        return self._rows[key]

    def errors(self, prompt, samples, prompt_samples=None, oracle=None):
        """How far each logprob is from the oracle's."""
        rows = self.expected(prompt + [sample.token for sample in samples], oracle)[:-1]
        scored = [*(prompt_samples or ())[1:], *samples]
        pairs = zip(rows[len(rows) - len(scored) :], scored, strict=True)
        return [
            abs(logprob - row[token])
            for row, sample in pairs
            for token, logprob in [(sample.token, sample.logprob), *(sample.top_logprobs or ())]
        ]

    def check(self, completions, oracle=None):
        for each in completions:
            errors = self.errors(each.prompt_tokens, each.samples, each.prompt_samples, oracle)
            assert all(error <= TOLERANCE for error in errors), f"off by {max(errors)}"
        return completions

    def check_chunks_and_prefix_hit(self):
        llm = self.llm(max_num_batched_tokens=24)
        *_, last = self.check(llm.generate(PROMPTS, scored(6)))
        (turn,) = self.check(llm.generate([last.prompt_tokens + last.tokens + random_tokens(5)], greedy(3)))
        assert turn.cached_tokens >= 64

    def check_sharded(self, launcher, **sizes):
        settings = {"backend": BACKEND, "dtype": "float32", "max_model_len": _CONTEXT, "max_num_batched_tokens": 24}
        found = [[] for _ in PROMPTS]

        async def run():
            engine = await launcher.load(prepared(self.folder, **sizes, **settings), no_progress)
            try:
                async for index, delta in engine.generate([(prompt, greedy(6)) for prompt in PROMPTS]):
                    found[index].append(delta.sample)
            finally:
                await engine.stop("done")

        asyncio.run(run())
        for prompt, samples in zip(PROMPTS, found, strict=True):
            assert len(samples) == 6
            assert all(error <= TOLERANCE for error in self.errors(prompt, samples))

    def check_parameter_count(self):
        """Of the text model. What `transformers` keeps as stored buffers, such as a router's bias, may count or not."""
        decoder = self.oracle.get_decoder()
        parameters = {*decoder.parameters(), *self.oracle.get_output_embeddings().parameters()}
        buffers = [each for name, each in decoder.named_buffers() if name in decoder.state_dict()]
        count = sum(each.numel() for each in parameters)
        assert prepared(self.folder).config.num_parameters() in (count, count + sum(map(torch.numel, buffers)))


def scored(count):
    return replace(greedy(count), prompt_logprobs=1)


def _logprobs(completion):
    return [sample.logprob for sample in completion.prompt_samples[1:]]


def _squeezed(model, prompts, params, **settings):
    """Runs the prompts with blocks for one sequence. Too few slots for states would only make the others wait."""

    def smallest_pools(plan, *arguments, **options):
        return plan.with_blocks([group.num_blocks for group in plan.groups], 12 if plan.recurrent else 0)

    with mock.patch.object(CachePlan, "grown_to", smallest_pools):
        llm = model.llm(**settings)
    completions = llm.generate(prompts, params)
    assert llm.stats().preemptions > 0
    return completions


class _Checks:
    def test_in_chunks_decoding_and_on_a_prefix_hit(self, model):
        model.check_chunks_and_prefix_hit()
        model.check_parameter_count()

    @pytest.mark.slow
    def test_whole_on_the_reference_back_end(self, model):
        model.check(model.llm(backend="reference").generate(PROMPTS, scored(6)))

    @pytest.mark.slow
    def test_after_preemption(self, model):
        prompts = [random_tokens(30, seed) for seed in range(3)]
        model.check(_squeezed(model, prompts, greedy(40), dtype="float32", max_num_batched_tokens=32))

    @pytest.mark.slow
    @pytest.mark.parametrize("kind", ["tensor", "pipeline"])
    def test_sharded(self, model, launcher, kind):
        size = {f"{kind}_parallel_size": model.variant.tensor_size if kind == "tensor" else 2}
        model.check_sharded(launcher, **size)

    @pytest.mark.slow
    @pytest.mark.skipif(BACKEND != "cpu", reason="only the cpu back end promises the same bits")
    def test_the_same_bits_under_load_with_replay_and_drafts(self, model):
        # With few tokens to choose from, the text repeats itself, so that some drafts are accepted and some not.
        few = [{"logit_bias": dict.fromkeys(range(count), 30)} for count in (0, 1, 2, 2, 3, 0)]
        params = [SamplingParams(max_tokens=40, logprobs=2, seed=1, ignore_eos=True, **each) for each in few]
        prompts = [PROMPTS[-1][:length] + random_tokens(3, length) for length in (66, 20, 35, 1, 35, 50)]
        stored = {"dtype": "bfloat16"}
        alone = model.llm(enforce_eager=True, speculative_tokens=0, max_num_seqs=1, **stored)
        # With a salt of its own, each finds nothing cached.
        salted = [replace(each, cache_salt=str(at)) for at, each in enumerate(params)]
        expected = [each.samples for each in alone.generate(prompts, salted)]
        loaded = model.llm(max_num_batched_tokens=17, cpu_threads=2, **stored)
        assert [each.samples for each in loaded.generate(prompts, params)] == expected
        # Only a small batch gets drafts.
        pairs = [loaded.generate(prompts[at : at + 2], params[at : at + 2]) for at in (0, 2, 4)]
        assert [each.samples for pair in pairs for each in pair] == expected
        stats = loaded.stats()
        assert stats.cached_tokens > 0
        assert stats.draft_tokens > stats.accepted_tokens > 0
        squeezed = _squeezed(model, prompts, params, max_num_batched_tokens=32, **stored)
        assert [each.samples for each in squeezed] == expected

    @pytest.mark.slow
    def test_int8(self, model):
        def logprobs(**settings):
            return _logprobs(model.llm(**settings).generate(PROMPTS[-1:], scored(1))[0])

        def distance(ours, theirs):
            """The median, since rounding changes a router's choice now and then."""
            return statistics.median(abs(a - b) for a, b in zip(ours, theirs, strict=True))

        rounded = logprobs(quantization="int8")
        assert 1e-4 < distance(rounded, logprobs()) < 0.3
        assert distance(rounded, logprobs(quantization="int8", backend="reference")) < 0.02

    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore::UserWarning:peft")
    def test_a_lora_on_every_dense_projection_matches_peft(self, model, tmp_path):
        import peft  # only in the process that runs these tests, since it is slow

        base = copy.deepcopy(model.oracle)
        linears = {each for each in base.get_decoder().modules() if type(each) is torch.nn.Linear}
        names = [name for name, each in base.named_modules() if each in linears]
        # PEFT would widen a pattern to the experts' matrices of the same last names.
        targets = [name for name in names if not re.search(model.variant.no_lora, name)]
        with torch.random.fork_rng():
            torch.manual_seed(0)
            oracle = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, target_modules=targets)).eval()
            for name, weight in oracle.named_parameters():
                if "lora_B" in name:
                    weight.data.normal_(std=0.2)
        oracle.save_pretrained(tmp_path, save_embedding_layers=False)
        llm = model.llm(max_num_batched_tokens=24)
        llm.load_adapter("lora", tmp_path)
        plain, adapted = llm.generate([PROMPTS[1]] * 2, [scored(6), replace(scored(6), adapter="lora")])
        model.check([plain])
        model.check([adapted], oracle)
        assert _logprobs(adapted) != pytest.approx(_logprobs(plain), abs=0.1)

    @pytest.mark.slow
    def test_hotseat_check_passes_it(self, model, tmp_path):
        # `make gpu-check` imports this module on machines that lack the server's packages.
        from hotseat_server.cli import check
        from hotseat_server.cli.arguments import make_parser
        from tests.support.server import manifest

        (tmp_path / "chat.yaml").write_text(manifest(model.folder))
        with pytest.raises(SystemExit) as ended, contextlib.redirect_stdout(io.StringIO()) as output:
            check.run(make_parser().parse_args(["check", str(tmp_path / "chat.yaml")]))
        assert ended.value.code == 0, output.getvalue()


def family_tests(variants: Mapping[str, Variant]) -> type:
    """A class of tests, which pytest collects if it is given a name that starts with Test."""

    class Tests(_Checks):
        @pytest.fixture(scope="class", params=variants)
        @classmethod
        def model(cls, request, tmp_path_factory):
            return variants[request.param].write(tmp_path_factory.mktemp("family"))

    return Tests
