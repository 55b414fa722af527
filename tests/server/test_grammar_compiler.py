"""The grammar compiler's process, stopped or killed."""

import asyncio
import signal
from types import SimpleNamespace

import pytest
import uvloop

from hotseat_engine.tokenization.tokenizer import Tokenizer
from hotseat_server.chat.messages import ChatMessage, Conversation, ToolDefinition
from hotseat_server.generation import grammar_compiler
from hotseat_server.generation.constraints import calls_guide, constrains_calls
from hotseat_server.generation.guides import Guide
from hotseat_server.generation.request import GenerationRequest
from hotseat_server.http.errors import ApiError
from hotseat_spec.settings import ServerSettings
from tests.support.models import prepared


@pytest.mark.parametrize(("fault", "problem"), [(signal.SIGSTOP, "did not compile"), (signal.SIGKILL, "was killed")])
def test_a_lost_compiler_fails_only_its_own_request_and_is_not_remembered(monkeypatch, fault, problem):
    start, processes = asyncio.create_subprocess_exec, []

    async def start_and_harm_the_first(*arguments, **options):
        processes.append(process := await start(*arguments, **options))
        if len(processes) == 1:
            process.send_signal(fault)
        is_stopped = len(processes) == 1 and fault == signal.SIGSTOP
        monkeypatch.setattr(grammar_compiler, "_COMPILE_SECONDS", 0.1 if is_stopped else 90)
        return process

    async def ask_twice():
        compiler, guide = grammar_compiler.GrammarCompiler(), Guide("regex", "ab", "guided_regex")
        answers = await asyncio.gather(*(compiler.compile(guide, "") for _ in range(2)), return_exceptions=True)
        return *answers, await processes[0].wait()

    monkeypatch.setattr(asyncio, "create_subprocess_exec", start_and_harm_the_first)
    monkeypatch.setattr(grammar_compiler, "_MAX_PROCESSES", 1)
    failed, queued, exit_code = asyncio.run(asyncio.wait_for(ask_twice(), 90))
    assert isinstance(failed, ApiError)
    assert problem in str(failed)
    assert (type(queued), exit_code) == (str, -signal.SIGKILL)


def test_a_compiler_that_is_killed_before_it_gets_its_input_is_a_503(monkeypatch):
    start = asyncio.create_subprocess_exec

    async def start_and_kill(*arguments, **options):
        (process := await start(*arguments, **options)).kill()
        await process.wait()
        await asyncio.sleep(0.05)
        return process

    monkeypatch.setattr(asyncio, "create_subprocess_exec", start_and_kill)
    with pytest.raises(ApiError, match="was killed"):
        uvloop.run(grammar_compiler.GrammarCompiler().compile(Guide("regex", "ab", "guided_regex"), ""))


def test_an_agents_turns_share_one_grammar_and_plain_tools_need_none(tiny):
    ready = prepared(tiny)
    tokenizer = Tokenizer(ready.tokenizer, ready.plan.max_model_len)
    model = SimpleNamespace(engine=SimpleNamespace(prepared=ready), tokenizer=tokenizer, settings=ServerSettings())

    def turn(count, **tool):
        messages = [ChatMessage(role="user", content="Hi")] * count
        return GenerationRequest(inputs=[Conversation(messages=messages, tools=[ToolDefinition(name="f", **tool)])])

    assert (constrains_calls(turn(1)), constrains_calls(turn(1, strict=True))) == (False, True)
    first = calls_guide(turn(1, strict=True), model)
    assert first == calls_guide(turn(3, strict=True), model)
    model.settings = ServerSettings(tool_call_parser="mistral")
    assert first != calls_guide(turn(1, strict=True), model)
