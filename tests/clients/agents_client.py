"""Tool loops with the OpenAI Agents SDK or pydantic-ai. The URL and the key are in the environment."""

import asyncio
import json
import sys

from pydantic import BaseModel

library, model, question, result = sys.argv[1:]
cities = []


class Report(BaseModel):
    sky: str


def get_weather(city: str) -> str:
    """The weather in a city."""
    cities.append(city)
    return result if len(cities) < 3 else "As JSON"


async def with_agents_sdk():
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", instructions="Be brief.", model=model, tools=[function_tool(get_weather)])
    whole = await Runner.run(agent, question)
    streamed = Runner.run_streamed(agent, question, previous_response_id=whole.last_response_id)
    async for _ in streamed.stream_events():
        pass
    typed = await Runner.run(agent.clone(output_type=Report), question)
    return [whole.final_output, streamed.final_output, typed.final_output.sky]


async def with_pydantic_ai():
    from pydantic_ai import Agent, NativeOutput

    agent = Agent(f"openai:{model}", instructions="Be brief.", tools=[get_weather])
    whole = await agent.run(question)
    async with agent.run_stream(question, message_history=whole.all_messages()) as streamed:
        text = await streamed.get_output()
    typed = await agent.run(question, output_type=NativeOutput(Report))
    return [whole.output, text, typed.output.sky]


answers = asyncio.run({"agents": with_agents_sdk, "pydantic_ai": with_pydantic_ai}[library]())
print(json.dumps({"answers": answers, "cities": cities}))
