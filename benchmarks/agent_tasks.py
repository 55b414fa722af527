"""The tasks of benchmarks/agent.py, which runs this in the clients' environment. It prints their outcomes as JSON.

Each answer must have a fact that the model can know only from a call with the right arguments.
"""

import asyncio
import json
import sys

import openai
from agents import Agent, AgentsException, Runner, ToolCallItem, function_tool

_UNKNOWN = "Nothing was found."
_TASKS = {
    "What is the temperature in Oslo?": "17",
    "How warm is it in Lima right now?": "26",
    "Where is my order 5521?": "Leipzig",
    "Which city has order 8830 reached?": "Porto",
    "How many lamps are in stock?": "43",
    "Check our stock of chairs.": "128",
    "What is Maria's phone extension?": "6402",
    "I need to call Tom. Find his extension.": "7719",
    "What does a ticket from Rome to Milan cost?": "58",
    "How much is the train from Bern to Basel?": "31",
}


@function_tool
def get_temperature(city: str) -> str:
    """Gives the current temperature in a city."""
    return {"oslo": "17 degrees Celsius", "lima": "26 degrees Celsius"}.get(city.lower(), _UNKNOWN)


@function_tool
def track_order(order_number: int) -> str:
    """Says where an order is."""
    return {5521: "In transit, at Leipzig", 8830: "In transit, at Porto"}.get(order_number, _UNKNOWN)


@function_tool
def count_stock(product: str) -> str:
    """Counts the items of a product that are in stock."""
    return {"lamp": "43", "chair": "128"}.get(product.lower().removesuffix("s"), _UNKNOWN)


@function_tool
def find_extension(name: str) -> str:
    """Finds a colleague's phone extension."""
    return {"maria": "6402", "tom": "7719"}.get(name.lower(), _UNKNOWN)


@function_tool
def get_fare(origin: str, destination: str) -> str:
    """Gives the price of a train ticket."""
    fares = {("rome", "milan"): '{"euros": 58}', ("bern", "basel"): '{"euros": 31}'}
    return fares.get((origin.lower(), destination.lower()), _UNKNOWN)


async def attempt(agent: Agent, question: str, fact: str) -> dict:
    try:
        result = await Runner.run(agent, question)
    except (AgentsException, openai.APIError) as error:
        return {"question": question, "calls": [], "answer": repr(error), "succeeded": False}
    made = [item.raw_item for item in result.new_items if isinstance(item, ToolCallItem)]
    calls, answer = [call.name + call.arguments for call in made], result.final_output
    return {"question": question, "calls": calls, "answer": answer, "succeeded": bool(calls) and fact in answer}


async def main(model: str) -> None:
    tools = [get_temperature, track_order, count_stock, find_extension, get_fare]
    agent = Agent(name="Assistant", instructions="You are a helpful assistant.", model=model, tools=tools)
    first, *others = _TASKS.items()
    # The first task leaves the tools' description in the prefix cache.
    outcomes = [await attempt(agent, *first), *await asyncio.gather(*(attempt(agent, *task) for task in others))]
    print(json.dumps(outcomes))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
