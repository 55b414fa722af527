"""Uses the server as a LangChain application would, and prints what it got. Takes the base URL and the model."""

import functools
import json
import operator
import sys
from typing import Literal

from langchain_openai import ChatOpenAI
from pydantic import BaseModel

QUESTION = "What is the capital of France?"


class Capital(BaseModel):
    """Records a country's capital."""

    city: Literal["Paris", "Rome"]
    is_large: bool


def summary(message):
    calls = [{"name": call["name"], "args": call["args"]} for call in message.tool_calls]
    usage = {name: message.usage_metadata[name] for name in ("input_tokens", "output_tokens")}
    return {"text": message.content, "calls": calls, "usage": usage}


def streamed(model):
    return summary(functools.reduce(operator.add, model.stream(QUESTION, stream_usage=True)))


if __name__ == "__main__":
    url, name = sys.argv[1:]
    chat = ChatOpenAI(base_url=url, model=name, api_key="none", temperature=0, max_tokens=64, max_retries=0)
    forced = chat.bind_tools([Capital], tool_choice="Capital")
    answers = {
        "invoke": summary(chat.invoke(QUESTION)),
        "stream": streamed(chat),
        "structured": chat.with_structured_output(Capital).invoke(QUESTION).model_dump(),
        "tool": summary(forced.invoke(QUESTION)),
        "streamed tool": streamed(forced),
    }
    print(json.dumps(answers))
