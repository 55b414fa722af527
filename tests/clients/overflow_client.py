"""Sends too much through LiteLLM and LangChain, and fails unless each raises its error for a full context."""

import sys
from functools import partial

import litellm
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI

URL, KEY, CONTEXT = sys.argv[1], sys.argv[2], int(sys.argv[3])
litellm.telemetry, litellm.suppress_debug_info = False, True


def expect(error, ask):
    try:
        list(ask())
    except error:
        print("raised")


# A text that is far too long is refused before all of it is tokenized. A short one may leave no room for max_tokens.
for length, max_tokens in ((CONTEXT, 8), (20 * CONTEXT, 8), (CONTEXT // 2, CONTEXT)):
    messages = [{"role": "user", "content": "a" * length}]
    chat = ChatOpenAI(base_url=f"{URL}/v1", model="chat", api_key=KEY, max_tokens=max_tokens, max_retries=0)
    for ask in (chat.invoke, chat.stream):
        expect(ContextOverflowError, partial(ask, messages))
    # For Messages, max_tokens is a ceiling.
    for model, base in [("openai/chat", f"{URL}/v1"), ("anthropic/chat", URL)][: 2 if length >= CONTEXT else 1]:
        ask = partial(litellm.completion, model, messages, api_base=base, api_key=KEY, max_tokens=max_tokens)
        for stream in (False, True):
            expect(litellm.ContextWindowExceededError, partial(ask, stream=stream))
