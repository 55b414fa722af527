"""The regular expressions of JSON schemas, which are ECMAScript's and are searched for."""

import re
from collections.abc import Iterator, Mapping

from llguidance import regex_to_lark

_PART = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]|\(\?<?[=!]|.", re.DOTALL)

_DAY = "(0[1-9]|1[0-9]|2[0-9])"
_DATE = f"[0-9]{{4}}-((0[13578]|1[02])-({_DAY}|3[01])|(0[469]|11)-({_DAY}|30)|02-{_DAY})"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_HOUR})"
_CLOCK = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_HEX = "[0-9a-fA-F]"
_GROUPS = [f"({_HEX}{{1,4}}(:{_HEX}{{1,4}}){{0,{count - 1}}})?" if count else "" for count in range(8)]
UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-VERSION{_HEX}{{3}}-VARIANT{_HEX}{{3}}-{_HEX}{{12}}"

FORMATS: Mapping[str, str] = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P([0-9]+W|([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_CLOCK})?|{_CLOCK})",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_LABEL}(\.{_LABEL})+",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_HEX}{{1,4}}(:{_HEX}{{1,4}}){{7}}", *(f"{_GROUPS[n]}::{_GROUPS[7 - n]}" for n in range(8))]),
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:([\w.~:/?#@!$&'()*+,;=-]|%{_HEX}{{2}})+",
    "uuid": UUID.replace("VERSION", _HEX).replace("VARIANT", _HEX),
}
"""The formats that llguidance has for JSON strings. It offers no way to use them for bare ones."""


def without_assertions(pattern: str) -> str:
    """Drops look-arounds and word boundaries. What is left matches all that the pattern did."""
    kept, skipped_depth = [], None
    for part, depth in _parts(pattern):
        if skipped_depth is not None:
            skipped_depth = None if (part, depth) == (")", skipped_depth) else skipped_depth
        elif part.startswith("(?"):
            skipped_depth = depth
        elif part not in (r"\b", r"\B"):
            kept.append(part)
    return "".join(kept)


def whole_match(regex: str) -> str:
    return f"/{regex_to_lark(regex, 'dw')}/"


def search_match(pattern: str) -> str:
    """A Lark regex for the texts in which the pattern is found."""
    branches: list[list[str]] = [[]]
    for part, depth in _parts(pattern):
        if (part, depth) == ("|", 0):
            branches.append([])
        else:
            branches[-1].append(part)

    def padded(parts: list[str]) -> str:
        bare = [part for part in parts if part not in ("^", "$")]
        return ("" if "^" in parts else "(?s:.*)") + "".join(bare) + ("" if "$" in parts else "(?s:.*)")

    return whole_match("|".join(map(padded, branches)))


def _parts(pattern: str) -> Iterator[tuple[str, int]]:
    """Each escape, class, opening of a look-around and other character, with the number of groups around it."""
    depth = 0
    for part in _PART.findall(pattern):
        depth -= part == ")"
        yield part, depth
        depth += part.startswith("(")
