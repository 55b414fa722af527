"""The input items as clients send them."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from hotseat_server.apis.common.openai_shapes import Text
from hotseat_server.apis.responses.history import Item
from hotseat_server.apis.responses.tools import MAX_TOOLS, NamespaceName, ToolName, ToolParam, flat_name
from hotseat_server.http.body import Fields, Items


class MessageItem(Fields):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Text = ""

    def plain(self) -> Item:
        return Item("system" if self.role == "developer" else self.role, self.content)


class ReasoningItem(Fields):
    type: Literal["reasoning"]
    content: Text = ""
    summary: Text = ""

    def plain(self) -> Item:
        return Item("reasoning", self.content or self.summary)


class _CallItem(Fields):
    call_id: str
    name: ToolName
    namespace: NamespaceName = ""


class FunctionCallItem(_CallItem):
    type: Literal["function_call"]
    arguments: str = ""

    def plain(self) -> Item:
        return Item("function_call", self.arguments, self.call_id, flat_name(self.namespace, self.name))


class CustomCallItem(_CallItem):
    type: Literal["custom_tool_call"]
    input: str = ""

    def plain(self) -> Item:
        return Item("custom_call", self.input, self.call_id, flat_name(self.namespace, self.name))


class CallOutputItem(Fields):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Text = ""

    def plain(self) -> Item:
        return Item("result", self.output, self.call_id)


class AdditionalToolsItem(Fields):
    type: Literal["additional_tools"]
    tools: Items[ToolParam] = Field(max_length=MAX_TOOLS)

    def plain(self) -> Item:
        return Item("tools", self.model_dump_json())


class ReferenceItem(Fields):
    """An output item of a stored response."""

    type: Literal["item_reference"] = "item_reference"
    id: str


_TAGS = {
    "message": "Message",
    "reasoning": "Reasoning",
    "function_call": "FunctionCall",
    "custom_tool_call": "CustomCall",
    "function_call_output": "Output",
    "custom_tool_call_output": "Output",
    "additional_tools": "Tools",
    "item_reference": "Reference",
}


def _with_type(item: Any) -> Any:
    """A message or a reference may come without its type. Any other item would be lost if it were ignored."""
    if not isinstance(item, dict):
        raise ValueError("must be an object")
    is_reference = "id" in item and "role" not in item and "content" not in item
    kind = item.get("type") or ("item_reference" if is_reference else "message")
    if not isinstance(kind, str) or kind not in _TAGS:
        raise ValueError(f"items of the type {kind!s:.40} are not supported")
    return item | {"type": kind}


InputItem = Annotated[
    Annotated[MessageItem, Tag("Message")]
    | Annotated[ReasoningItem, Tag("Reasoning")]
    | Annotated[FunctionCallItem, Tag("FunctionCall")]
    | Annotated[CustomCallItem, Tag("CustomCall")]
    | Annotated[CallOutputItem, Tag("Output")]
    | Annotated[AdditionalToolsItem, Tag("Tools")]
    | Annotated[ReferenceItem, Tag("Reference")],
    Discriminator(lambda item: _TAGS[item["type"]]),
    BeforeValidator(_with_type),
]
