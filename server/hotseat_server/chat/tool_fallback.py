"""Writes tools, calls and results into the text of messages, for a chat template that ignores tools."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

from hotseat_server.chat.formats import ToolCallFormat


def inline_tools(
    messages: list[dict[str, Any]], tools: Sequence[dict[str, Any]], call_format: ToolCallFormat
) -> list[dict[str, Any]]:
    """The messages and the tools are in the form that templates take."""
    plain: list[dict[str, Any]] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in group)
            plain.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
            text = "\n".join(filter(None, [message["content"], *map(call_format.write, calls)]))
            plain.append({name: value for name, value in message.items() if name != "tool_calls"} | {"content": text})
    if not tools:
        return plain
    described = [json.dumps(tool, ensure_ascii=False) for tool in tools]
    example = call_format.write('{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}')
    notice = "\n".join(["You can call these functions:", *described, "To call one, answer in this form:", example])
    if plain[0]["role"] == "system":
        return [plain[0] | {"content": f"{plain[0]['content']}\n\n{notice}"}, *plain[1:]]
    return [{"role": "system", "content": notice}, *plain]
