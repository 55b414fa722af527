"""Tries a model's chat template on sample conversations, before the model is loaded."""

import resource
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

import jinja2
import psutil
from msgspec.structs import replace

from hotseat_engine.api.errors import ModelError, one_line, size_text
from hotseat_engine.api.params import SamplingParams
from hotseat_engine.spec.prepared import Prepared
from hotseat_engine.tokenization.samples import sample_chats
from hotseat_engine.tokenization.tokenizer import Tokenizer, TokenizerData, explain_template_error, render_chat
from hotseat_spec.settings import ModelSettings

# Published templates take milliseconds and kilobytes. The time is CPU time, so a busy machine fails no template.
_CPU_SECONDS = 3.0
_MEMORY_BYTES = 128 << 20
# No template has this word by itself.
_USERS_WORD = "marmalade"


class _OutOfTime(BaseException):
    """This is not an Exception, since Jinja swallows those while it folds constants."""


def with_template_tried(prepared: Prepared, model: ModelSettings) -> Prepared:
    """The same model with its templates' traits, and `template_fault` if no sample makes a prompt that it can run.

    Raises ModelError for a template that is not Jinja. It limits the whole process for a moment, from the main thread.
    """
    data = prepared.tokenizer
    if data.chat_template is None:
        return prepared
    try:
        fault = _find_fault(prepared, model)
        with _limited():
            templates = filter(None, (data.chat_template, data.tool_template))
            data = replace(data, traits={template: data.traits_of(template) for template in templates})
    except (_OutOfTime, MemoryError) as error:
        limit = size_text(_MEMORY_BYTES) if isinstance(error, MemoryError) else f"{_CPU_SECONDS:g} s"
        fault = f"takes more than {limit} to render a short conversation."
        # The template is dropped, since no thread of the server could be stopped once it had begun to render it.
        data = replace(data, chat_template=None, tool_template=None)
    return replace(
        prepared, tokenizer=replace(data, template_fault=fault and f"The chat template from {_source(model)} {fault}")
    )


def check_syntax(data: TokenizerData, model: ModelSettings) -> None:
    """Raises ModelError if the template is not Jinja."""
    try:
        if data.chat_template is not None:
            render_chat(data, **sample_chats()[0])
    except jinja2.TemplateSyntaxError as error:
        problem = f"The chat template is not valid: line {error.lineno}: {error.message}."
        raise ModelError("BadTokenizer", f"{problem} It comes from {_source(model)}.") from None
    except Exception:  # The template may want other messages than these, such as a system prompt.
        return


def _find_fault(prepared: Prepared, model: ModelSettings) -> str | None:
    data, errors, prompts = prepared.tokenizer, [], []
    # A library's first use takes time and memory that are not the template's.
    render_chat(data, [], template=" ")
    with _limited():
        check_syntax(data, model)
        for marked, shortest in zip(sample_chats(_USERS_WORD), sample_chats(), strict=True):
            try:
                if _USERS_WORD in render_chat(data, **marked).lower():
                    prompts.append(render_chat(data, **shortest))
                else:
                    errors.append("leaves the user's words out of the prompt. Is a name such as `content` misspelt?")
            except MemoryError:
                raise
            except Exception as error:  # A template is a program, and can raise anything.
                errors.append(f"can render no conversation: {explain_template_error(error)}.")
    if not prompts:
        return errors[0]
    tokenizer, errors = Tokenizer(data, prepared.plan.max_model_len), []
    for prompt in prompts:
        try:
            prepared.check(tokenizer.encode(prompt, add_special_tokens=False), SamplingParams(max_tokens=1))
            return None
        except Exception as error:  # tokenizers raises bare exceptions
            errors.append(f"makes no prompt that the model can run, even of one letter. {one_line(error)}.")
    return errors[0]


@contextmanager
def _limited() -> Iterator[None]:
    """Raises _OutOfTime or MemoryError in a block that takes too much."""

    def interrupt(*_: object) -> NoReturn:
        raise _OutOfTime

    with ExitStack() as undo:
        if sys.platform == "linux":
            soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
            wanted = psutil.Process().memory_info().data + _MEMORY_BYTES
            undo.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft, hard))
            resource.setrlimit(resource.RLIMIT_DATA, (min(wanted, soft) if soft >= 0 else wanted, hard))
        undo.callback(signal.signal, signal.SIGPROF, signal.signal(signal.SIGPROF, interrupt))
        undo.callback(signal.setitimer, signal.ITIMER_PROF, 0)
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        yield


def _source(model: ModelSettings) -> str:
    return "model.chatTemplate" if model.chat_template else model.tokenizer or model.source
