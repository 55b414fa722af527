"""Which modules a scheme is for. Makers say that with names, wildcards or regular expressions."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hotseat_engine.loading.formats.base import MIN_GROUP_SIZE
from hotseat_engine.loading.formats.names import standard_name
from hotseat_engine.spec.quantization import Scheme

# A maker's regular expression is for a module's whole name, and standard names have lost what it starts with.
_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.", "language_model.", "backbone.")


class UnsupportedSchemeError(Exception):
    """Its text names a way of quantizing, to follow "The model is quantized with"."""


@dataclass(frozen=True)
class Rule:
    scheme: Scheme | None
    """None leaves the modules in floats."""
    pattern: re.Pattern[str]
    prefixes: Sequence[str] = ("",)

    def matches(self, module: str) -> bool:
        return any(self.pattern.match(prefix + module) for prefix in self.prefixes)


Rules = list[Rule]
"""The first that matches a module is the one that counts."""


def everything(scheme: Scheme) -> Rule:
    return Rule(scheme, re.compile(""))


def exactly(scheme: Scheme | None, modules: Iterable[str]) -> Rule:
    return Rule(scheme, re.compile(f"({_any_of(modules)})$"))


def within(scheme: Scheme | None, modules: Iterable[str] | None) -> Rule:
    """These modules and all that they contain. A name may have wildcards, and may leave out its first words."""
    return Rule(scheme, re.compile(rf"(.*\.)?({_any_of(modules or ())})(\.|$)"))


def matching(scheme: Scheme | None, pattern: str) -> Rule:
    try:
        return Rule(scheme, re.compile(pattern), _PREFIXES)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression ({error})") from None


def with_checked_groups(scheme: Scheme) -> Scheme:
    """Raises UnsupportedSchemeError unless the kernels take groups of its size."""
    if scheme.group_size % MIN_GROUP_SIZE or scheme.group_size < 0 or scheme.block_rows < 1:
        groups = f"groups of {scheme.group_size}, which is no multiple of {MIN_GROUP_SIZE}"
        raise UnsupportedSchemeError(f"{scheme.name} in {groups}")
    return scheme


def fp8_blocks(block: Sequence[int | str] | None) -> Scheme:
    """FP8 with a scale for each block of [outputs, inputs], or else for each row or matrix."""
    rows, size = map(int, block or (1, 0))
    return with_checked_groups(Scheme(format="fp8", bits=8, group_size=size, block_rows=rows))


def _any_of(modules: Iterable[str]) -> str:
    if isinstance(modules, str):
        raise TypeError(f"{modules!r} must be a list of modules")
    return "|".join(re.escape(standard_name(module)).replace(r"\*", ".*") for module in modules) or "(?!)"
