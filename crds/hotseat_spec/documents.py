"""Reads the YAML or JSON documents of a file as kubectl does, however an editor or a shell has saved it."""

import json
import re
from typing import Any

import yaml


def read_documents(content: bytes) -> list[Any]:
    """Returns the documents that are not empty. Raises ValueError, which says where the mistake is."""
    try:
        # Files that were concatenated may each begin with a byte order mark.
        text = re.sub("(?m)^\ufeff", "", content.decode(json.detect_encoding(content)))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not {error.encoding.upper()} text; save the file as UTF-8") from None
    try:
        return [document for document in _load(text) if document is not None]
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"not valid YAML: {_explain(error)}{_no_break_space_hint(text)}") from None
    except Exception as error:  # PyYAML also raises other errors, such as RecursionError.
        raise ValueError(f"not valid YAML: {' '.join(str(error).split())}") from None


def _load(text: str) -> list[Any]:
    # JSON is tried first, since PyYAML refuses JSON with tabs, and reads an escaped emoji as two broken characters.
    try:
        return [json.loads(text, object_pairs_hook=_without_repeats)]
    except json.JSONDecodeError:
        return list(yaml.load_all(text, _KubectlLoader))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"{key} is given twice")
        fields[key] = value
    return fields


def _explain(error: yaml.MarkedYAMLError) -> str:
    problem = "a tab cannot indent; use spaces" if "'\\t'" in str(error.problem) else error.problem
    where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
    began = error.context_mark and error.problem_mark and error.context_mark.line < error.problem_mark.line
    since = f", {error.context} from line {error.context_mark.line + 1}" if began and error.context_mark else ""
    return f"{where}{problem}{since}"


def _no_break_space_hint(text: str) -> str:
    """Text from a web page may have no-break spaces, which look like spaces but which YAML takes for letters."""
    lines = enumerate(text.split("\n"), 1)
    number = next((number for number, line in lines if re.match("[ -]*(\\w+:)?\xa0", line)), None)
    return f"; line {number} has a no-break space where a plain one belongs" if number else ""


class _KubectlLoader(yaml.SafeLoader):
    """Refuses a key that is given twice, where PyYAML would keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} is given twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return node


# To kubectl a date and a lone = are text, and 1e-3 is a number.
for _tag in "timestamp", "value":
    _KubectlLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: str(node.value))
_KubectlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d{1,2}$"), "-+0123456789"
)
