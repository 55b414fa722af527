"""Messages and their content blocks as Anthropic's clients send them, and the neutral messages that they stand for."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from hotseat_server.apis.anthropic.signatures import omitted_thought
from hotseat_server.chat.messages import ChatMessage, PastToolCall
from hotseat_server.http.body import Fields, Items

# Claude Code starts its system prompt with this line. It differs in each request, and so would defeat the prefix cache.
_BILLING_HEADER = "x-anthropic-billing-header"


class TextBlock(Fields):
    type: Literal["text"] = "text"
    text: str


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Texts = Annotated[Items[TextBlock], BeforeValidator(_as_blocks, json_schema_input_type=str | list[TextBlock])]


class SearchResultBlock(Fields):
    type: Literal["search_result"]
    title: str = ""
    source: str = ""
    content: Texts = []

    @property
    def text(self) -> str:
        return "\n".join(filter(None, [self.title, self.source, *(block.text for block in self.content)]))


class DocumentSource(Fields):
    type: str = Field(examples=["text", "content"])
    data: str = ""
    content: Texts = []

    @field_validator("type")
    @classmethod
    def _refuse_files(cls, kind: str) -> str:
        if kind not in ("text", "content"):
            raise ValueError("a document's source must be text or content, since the model reads only text")
        return kind


class DocumentBlock(Fields):
    type: Literal["document"]
    title: str = ""
    context: str = ""
    source: DocumentSource

    @property
    def text(self) -> str:
        parts = [self.title, self.context, self.source.data, *(block.text for block in self.source.content)]
        return "\n".join(filter(None, parts))


class ToolReferenceBlock(Fields):
    type: Literal["tool_reference"]
    tool_name: str

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


class SkippedBlock(Fields):
    """Only Anthropic can read a redacted thought, or run a server tool. A block of any unknown type is refused."""

    type: str = Field(examples=["redacted_thinking"])

    @field_validator("type")
    @classmethod
    def _refuse_unknown(cls, kind: str) -> str:
        if kind == "image":
            raise ValueError("image blocks are not supported, since the model reads only text")
        if kind != "redacted_thinking" and not kind.endswith(("_tool_use", "_tool_result")):
            raise ValueError(f"blocks of type {kind[:40]!r} are not supported here")
        return kind


def _by_type(**tags: str) -> Discriminator:
    """The tags are the names of classes, which an error's location leaves out."""

    def tag(block: Any) -> str:
        kind = block.get("type") if isinstance(block, dict) else None
        return tags.get(kind, "Skipped") if isinstance(kind, str) else "Skipped"

    return Discriminator(tag)


_TEXT_TAGS = {
    "text": "Text",
    "search_result": "SearchResult",
    "document": "Document",
    "tool_reference": "ToolReference",
}
_Part = (
    Annotated[TextBlock, Tag("Text")]
    | Annotated[SearchResultBlock, Tag("SearchResult")]
    | Annotated[DocumentBlock, Tag("Document")]
    | Annotated[ToolReferenceBlock, Tag("ToolReference")]
    | Annotated[SkippedBlock, Tag("Skipped")]
)
ResultPart = Annotated[_Part, _by_type(**_TEXT_TAGS)]


class ToolResultBlock(Fields):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[
        Items[ResultPart], BeforeValidator(_as_blocks, json_schema_input_type=str | list[ResultPart])
    ] = []
    is_error: bool = False
    status: str = ""

    def neutral(self) -> ChatMessage:
        # Chat templates have no field for a failure, so the text must tell the model.
        prefix = "Error: " if self.is_error or self.status == "failed" else ""
        return ChatMessage(role="tool", content=prefix + _text_of(self.content), tool_call_id=self.tool_use_id)


class ToolUseBlock(Fields):
    type: Literal["tool_use"]
    id: str
    name: str = Field(min_length=1, max_length=256)
    input: dict[str, Any] = {}


class ThinkingBlock(Fields):
    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


Block = Annotated[
    _Part
    | Annotated[ToolResultBlock, Tag("ToolResult")]
    | Annotated[ToolUseBlock, Tag("ToolUse")]
    | Annotated[ThinkingBlock, Tag("Thinking")],
    _by_type(**_TEXT_TAGS, tool_result="ToolResult", tool_use="ToolUse", thinking="Thinking"),
]
_ROLE_OF_BLOCK = {"tool_result": "user", "tool_use": "assistant", "thinking": "assistant"}


class AnthropicMessage(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], BeforeValidator(_as_blocks, json_schema_input_type=str | list[Block])]

    @model_validator(mode="after")
    def _check_roles(self) -> Self:
        for block in self.content:
            if (role := _ROLE_OF_BLOCK.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message with the role {role}")
        return self


def neutral_messages(system: Sequence[TextBlock], messages: Sequence[AnthropicMessage]) -> list[ChatMessage]:
    """Neighbours of one role are one turn. A later system message stays in its place, to keep the prompt's prefix."""
    first = AnthropicMessage.model_construct(role="system", content=list(system))
    neutral: list[ChatMessage] = []
    for role, turn in itertools.groupby([first, *messages], lambda message: message.role):
        blocks = [block for message in turn for block in message.content]
        neutral += {"system": _system, "user": _user, "assistant": _assistant}[role](blocks)
    return neutral


def _system(blocks: Sequence[Block]) -> Iterator[ChatMessage]:
    texts = [text.partition("\n")[2].lstrip() if text.startswith(_BILLING_HEADER) else text for text in _texts(blocks)]
    if any(texts):
        yield ChatMessage(role="system", content="\n\n".join(filter(None, texts)))


def _user(blocks: Sequence[Block]) -> Iterator[ChatMessage]:
    # Templates want the results right after their calls.
    results = [block.neutral() for block in blocks if isinstance(block, ToolResultBlock)]
    yield from results
    if (text := _text_of(blocks)) or not results:
        yield ChatMessage(role="user", content=text)


def _assistant(blocks: Sequence[Block]) -> Iterator[ChatMessage]:
    thoughts = [each.thinking or omitted_thought(each.signature) for each in blocks if isinstance(each, ThinkingBlock)]
    yield ChatMessage(
        role="assistant",
        # These blocks are pieces of one text that the model wrote.
        content="".join(_texts(blocks)),
        reasoning="\n\n".join(filter(None, thoughts)),
        tool_calls=[
            PastToolCall(id=block.id, name=block.name, arguments=block.input)
            for block in blocks
            if isinstance(block, ToolUseBlock)
        ],
    )


def _texts(blocks: Iterable[Block]) -> list[str]:
    kinds = (TextBlock, SearchResultBlock, DocumentBlock, ToolReferenceBlock)
    return [block.text for block in blocks if isinstance(block, kinds)]


def _text_of(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, _texts(blocks)))
