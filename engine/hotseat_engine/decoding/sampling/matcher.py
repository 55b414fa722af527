"""Token masks for constrained decoding. They are made on threads, so a slow grammar delays only its own request."""

import threading
from collections.abc import Collection
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from hotseat_engine.grammars import explain
from hotseat_engine.stopwatch import Stopwatch
from hotseat_engine.tokenization.tokenizer import Tokenizer

_THREADS = 8


class Matchers:
    """What an engine's matchers share. It starts no thread and builds nothing until a request has a grammar."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_tokens: Collection[int]) -> None:
        self.vocab_size = vocab_size
        """The number of the model's logits. Its tokenizer may have more tokens, or fewer."""
        # There are two pools, so that grammars which are slow to compile do not hold up those that are running.
        self.compiling = ThreadPoolExecutor(_THREADS // 4, "compile")
        self.matching = ThreadPoolExecutor(_THREADS, "match")
        self._arguments = tokenizer.data.definition, max(vocab_size, tokenizer.vocab_size), sorted(eos_tokens) or None
        self._tokenizer: LLTokenizer | None = None
        self._lock = threading.Lock()

    def compile(self, grammar: str) -> LLMatcher:
        with self._lock:
            if self._tokenizer is None:
                self._tokenizer = LLTokenizer(*self._arguments)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))


class Matcher:
    """One request's position in its grammar."""

    def __init__(self, shared: Matchers, grammar: str) -> None:
        self._shared = shared
        self._matcher: LLMatcher
        self.allowed: Future[NDArray[np.bool_]] = shared.compiling.submit(self._start, grammar)
        """Which tokens may come next. Its result raises if the grammar is invalid or too complex."""
        self.waiting = Stopwatch()
        """Times the wait for `allowed`."""

    def accept(self, token: int) -> None:
        self.allowed = self._shared.matching.submit(self._advance, [token], 0)
        self.waiting.reset()

    def take_back(self, count: int) -> None:
        self.allowed = self._shared.matching.submit(self._advance, [], count)
        self.waiting.reset()

    def _start(self, grammar: str) -> NDArray[np.bool_]:
        self._matcher = self._shared.compile(grammar)
        return self._advance([], 0)

    def _advance(self, tokens: list[int], taken_back: int) -> NDArray[np.bool_]:
        matcher = self._matcher
        if taken_back:
            matcher.rollback(taken_back)
        if tokens:
            matcher.consume_tokens(tokens)
        mask = matcher.compute_bitmask()
        if matcher.is_error():
            raise ValueError(explain(matcher.get_error()))
        allowed = np.unpackbits(np.frombuffer(mask, np.uint8), count=self._shared.vocab_size, bitorder="little")
        if not allowed.any():
            raise ValueError("it allows no token that this model has")
        return allowed.view(np.bool_)
