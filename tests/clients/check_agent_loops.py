"""Each package, with its defaults, runs a call, its result and an answer. The model, `granite`, decides to call.

Usage: check_agent_loops.py PACKAGE. The packages' own variables give the mesh's URL and its key.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import agents
import anthropic
import openai
import pydantic_ai

QUESTION = "What is the temperature in Oslo?"
cities: list[str] = []


def get_temperature(city: str) -> str:
    """Get the current temperature in a city."""
    cities.append(city)
    return "17 degrees"


def with_anthropic() -> Any:
    messages = [{"role": "user", "content": QUESTION}]
    tools = [anthropic.beta_tool(get_temperature)]
    beta = anthropic.Anthropic().beta
    runner = beta.messages.tool_runner(model="granite", max_tokens=4096, messages=messages, tools=tools)
    return runner.until_done().content[0].text


def with_openai() -> Any:
    responses = openai.OpenAI().responses
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    tools = [
        {"type": "function", "name": "get_temperature", "description": get_temperature.__doc__, "parameters": schema}
    ]
    first = responses.create(model="granite", input=QUESTION, tools=tools)
    (call,) = first.output
    output = get_temperature(**json.loads(call.arguments))
    result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
    return responses.create(model="granite", input=[result], tools=tools, previous_response_id=first.id).output_text


def with_openai_agents() -> Any:
    agent = agents.Agent(name="Weather", model="granite", tools=[agents.function_tool(get_temperature)])
    return agents.Runner.run_sync(agent, QUESTION).final_output


def with_pydantic_ai() -> Any:
    return pydantic_ai.Agent("openai:granite", tools=[get_temperature]).run_sync(QUESTION).output


if __name__ == "__main__":
    loops: dict[str, Callable[[], Any]] = {
        "anthropic": with_anthropic,
        "openai": with_openai,
        "openai-agents": with_openai_agents,
        "pydantic-ai": with_pydantic_ai,
    }
    answer = loops[sys.argv[1]]()
    assert cities == ["Oslo"] and "17" in answer, (cities, answer)
    print("passed")
