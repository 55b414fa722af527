"""The kinds of output item. Each writes itself as it stands, and as the events that add up to it."""

import re
from abc import ABC, abstractmethod
from typing import ClassVar

import pydantic_core

from hotseat_server.apis.common.openai_shapes import parse_arguments
from hotseat_server.apis.responses.history import Item
from hotseat_server.apis.responses.store import item_id
from hotseat_server.apis.responses.tools import CUSTOM_PARAMETER, OfferedTool
from hotseat_server.generation.events import ToolCallDelta
from hotseat_server.http.reply import Json

_INPUT_START = re.compile(rf'\s*\{{\s*"{CUSTOM_PARAMETER}"\s*:\s*"')
_MAX_INPUT_START = 64
# This matches the inside of a JSON string up to its end, or up to an escape that is not yet whole.
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u[dD][89abAB]..\\u....|\\u(?![dD][89abAB])....)*+')


class OutputItem(ABC):
    kind: ClassVar[str]
    id_prefix: ClassVar[str]

    def __init__(self, response_id: str, index: int) -> None:
        self.status = "in_progress"
        self._id, self._index = item_id(self.id_prefix, response_id, index), index
        self._pieces: list[str] = []

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def body(self) -> Json:
        return {"type": self.kind, "id": self._id, "status": self.status, **self._fields()}

    def open(self) -> list[Json]:
        return [{"type": "response.output_item.added", "output_index": self._index, "item": self.body()}]

    def close(self, status: str) -> list[Json]:
        self.status, events = status, self._last_events()
        return [*events, {"type": "response.output_item.done", "output_index": self._index, "item": self.body()}]

    @abstractmethod
    def add(self, piece: str) -> list[Json]: ...

    @abstractmethod
    def plain(self) -> Item: ...

    @abstractmethod
    def _fields(self) -> Json: ...

    @abstractmethod
    def _last_events(self) -> list[Json]: ...

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "item_id": self._id, "output_index": self._index, **fields}


class _TextItem(OutputItem):
    """Its content is one part, which is added after the item."""

    part_kind: ClassVar[str]
    _has_part = False

    def open(self) -> list[Json]:
        events, self._has_part = super().open(), True
        return [*events, self._event("content_part.added", content_index=0, part=self._part())]

    def add(self, piece: str) -> list[Json]:
        self._pieces.append(piece)
        return [self._event(f"{self.part_kind}.delta", content_index=0, delta=piece)]

    def _part(self) -> Json:
        return {"type": self.part_kind, "text": self.text}

    def _fields(self) -> Json:
        return {"content": [self._part()] if self._has_part else []}

    def _last_events(self) -> list[Json]:
        return [
            self._event(f"{self.part_kind}.done", content_index=0, text=self.text),
            self._event("content_part.done", content_index=0, part=self._part()),
        ]


class Reasoning(_TextItem):
    kind, id_prefix, part_kind = "reasoning", "rs", "reasoning_text"

    def plain(self) -> Item:
        return Item("reasoning", self.text)

    def _fields(self) -> Json:
        return {"summary": [], **super()._fields()}


class Message(_TextItem):
    kind, id_prefix, part_kind = "message", "msg", "output_text"

    def __init__(self, response_id: str, index: int) -> None:
        super().__init__(response_id, index)
        self._logprobs: list[Json] = []

    def add(self, piece: str, logprobs: list[Json] | None = None) -> list[Json]:
        self._logprobs += logprobs or []
        return [event | {"logprobs": logprobs or []} for event in super().add(piece)]

    def plain(self) -> Item:
        return Item("assistant", self.text)

    def _part(self) -> Json:
        return super()._part() | {"annotations": [], "logprobs": list(self._logprobs)}

    def _fields(self) -> Json:
        return {"role": "assistant", **super()._fields()}

    def _last_events(self) -> list[Json]:
        text_done, part_done = super()._last_events()
        return [text_done | {"logprobs": self._logprobs}, part_done]


class Call(OutputItem):
    def __init__(self, response_id: str, index: int, call: ToolCallDelta, tool: OfferedTool) -> None:
        super().__init__(response_id, index)
        self.call, self._tool = call, tool

    def _fields(self) -> Json:
        namespace = {"namespace": self._tool.namespace} if self._tool.namespace else {}
        return {"call_id": self.call.id, "name": self._tool.name, **namespace}


class FunctionCall(Call):
    kind, id_prefix = "function_call", "fc"

    def add(self, piece: str) -> list[Json]:
        self._pieces.append(piece)
        return [self._event("function_call_arguments.delta", delta=piece)] if piece else []

    def plain(self) -> Item:
        return Item("function_call", self.text, self.call.id, self.call.name)

    def _fields(self) -> Json:
        return super()._fields() | {"arguments": self.text}

    def _last_events(self) -> list[Json]:
        return [self._event("function_call_arguments.done", name=self._tool.name, arguments=self.text)]


class CustomCall(Call):
    """The model writes a JSON object of one string, and the client gets that string as it comes."""

    kind, id_prefix = "custom_tool_call", "ctc"

    def __init__(self, response_id: str, index: int, call: ToolCallDelta, tool: OfferedTool) -> None:
        super().__init__(response_id, index, call, tool)
        self._arguments: list[str] = []
        self._unread, self._is_inside, self._has_stopped = "", False, False

    def add(self, piece: str) -> list[Json]:
        self._arguments.append(piece)
        return [] if self._has_stopped else self._send(self._read(piece))

    def plain(self) -> Item:
        return Item("custom_call", self.text, self.call.id, self.call.name)

    def _read(self, piece: str) -> str:
        self._unread += piece
        if not self._is_inside:
            if not (start := _INPUT_START.match(self._unread, 0, _MAX_INPUT_START)):
                self._has_stopped = len(self._unread) >= _MAX_INPUT_START
                return ""
            self._is_inside, self._unread = True, self._unread[start.end() :]
        whole = _WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        # More than a surrogate pair is left only after the string's end, or after an escape that is not valid.
        self._has_stopped = len(self._unread) >= len(r"\ud83d\ude00")
        try:
            return str(pydantic_core.from_json(f'"{whole[0]}"'))
        except ValueError:
            self._has_stopped = True
            return ""

    def _send(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event("custom_tool_call_input.delta", delta=text)] if text else []

    def _fields(self) -> Json:
        return super()._fields() | {"input": self.text}

    def _last_events(self) -> list[Json]:
        """Sends what could not be read on the way. A model may have given its one string another name."""
        whole = "".join(self._arguments)
        if isinstance(arguments := parse_arguments(whole), dict):
            value = arguments.get(CUSTOM_PARAMETER, next(iter(arguments.values()), ""))
            whole = value if isinstance(value, str) else whole
        elif self._is_inside or self.status != "completed":
            whole = ""
        events = self._send(whole.removeprefix(self.text)) if whole.startswith(self.text) else []
        return [*events, self._event("custom_tool_call_input.done", input=self.text)]
