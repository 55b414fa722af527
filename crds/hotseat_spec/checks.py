"""The checks that a new model must pass before it gets traffic."""

import re
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from hotseat_spec.base import Settings


class CheckMessage(Settings):
    """One message of a check's conversation."""

    role: Literal["system", "developer", "user", "assistant"]
    """Who speaks."""
    content: str
    """The message's text."""


class CheckFunction(Settings):
    """A function that the model may call."""

    name: str = Field(min_length=1, max_length=256)
    """The name to call it by."""
    description: str = Field(default_factory=str)
    """What it does, for the model to read."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """The JSON schema of its arguments."""
    strict: bool = False
    """As in OpenAI's API."""


class CheckTool(Settings):
    """A tool, as OpenAI's API takes it."""

    type: Literal["function"] = "function"
    """The kind of tool."""
    function: CheckFunction


class ExpectedCall(Settings):
    """A call to one of the tools that the answer must make."""

    name: str = Field(min_length=1)
    """The function's name."""
    arguments: dict[str, Any] = Field(default_factory=dict)
    """Arguments that the call must have, with these very values. It may have others too."""


class Check(Settings):
    """A conversation or a prompt that a new model must answer well before it gets traffic."""

    messages: tuple[CheckMessage, ...] = Field((), min_length=1)
    """A conversation to answer greedily through the chat route, each message as {role, content}."""
    prompt: str | None = Field(None, min_length=1)
    """In place of messages: text to complete greedily, with no chat template, to embed, or a reranker's query."""
    expect: str | None = None
    """A regular expression that must be found in the answer's content, or in the completion."""
    tools: tuple[CheckTool, ...] = Field((), min_length=1)
    """With messages: the tools that the model may call, each as {type: function, function: {name, description,
    parameters}}."""
    expect_call: ExpectedCall | None = None
    """With tools: a call that the answer must make, as {name, arguments}. It may have more arguments than these."""
    max_tokens: int = Field(32, ge=1)
    """The most tokens to generate, reasoning included."""
    adapter: str | None = Field(None, min_length=1)
    """The name of an adapter to answer with."""
    near: str | None = Field(None, min_length=1)
    """For an embedding model or a reranker, in place of expect: a text that must suit the prompt better than `far`."""
    far: str | None = Field(None, min_length=1)
    """The text that must have the lower cosine similarity to the prompt, or a reranker's lower score."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        given = [each is not None for each in (self.expect, self.near, self.far)]
        if bool(self.messages) == (self.prompt is not None):
            raise ValueError("needs either messages or a prompt, and not both")
        if not self.messages:
            if self.tools or self.expect_call:
                raise ValueError("tools and expectCall need messages in place of the prompt")
            if given not in ([True, False, False], [False, True, True]):
                raise ValueError("needs either expect or, for an embedding model or a reranker, both near and far")
        elif self.near or self.far:
            raise ValueError("near and far are for an embedding model or a reranker, and need a prompt, not messages")
        elif self.expect is None and self.expect_call is None:
            raise ValueError("messages need expect or expectCall")
        elif self.expect_call and self.expect_call.name not in [tool.function.name for tool in self.tools]:
            raise ValueError(f"expectCall names {self.expect_call.name}, which is not among the check's tools")
        return self

    @field_validator("expect")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
        return pattern
