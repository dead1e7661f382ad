"""Drives the anthropic, openai, openai-agents and pydantic-ai packages against a small random model named `tiny`.

Such a model calls a tool only when forced. The packages' own variables give the mesh's URL and its key.
"""

import asyncio
import sys
import unittest
from typing import Any, Literal

import agents
import anthropic
import openai
import pydantic
import pydantic_ai

QUESTION: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]
# A random model may stop at once, or never.
SEEDED = {"seed": 1}
ENDLESS = {"seed": 1, "ignore_eos": True}


class Place(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid")
    city: Literal["Oslo", "北京"]
    days: int = pydantic.Field(ge=1, le=7)


class Messages(unittest.TestCase):
    client = anthropic.Anthropic(max_retries=0)
    ask: dict[str, Any] = {"model": "tiny", "messages": QUESTION, "max_tokens": 12, "extra_body": ENDLESS}

    def test_a_stream_adds_up_to_the_whole_message_and_the_prompt_is_cached(self) -> None:
        system = "Answer in few words. " * 8
        whole = self.client.messages.create(**self.ask, system=system)
        anthropic.types.Message.model_validate(whole.to_dict())
        with self.client.messages.stream(**self.ask, system=system) as stream:
            streamed = stream.get_final_message()
        self.assertEqual((streamed.content[0].text, streamed.stop_reason), (whole.content[0].text, "max_tokens"))
        count = self.client.messages.count_tokens(model="tiny", messages=QUESTION, system=system).input_tokens
        self.assertEqual(streamed.usage.input_tokens + streamed.usage.cache_read_input_tokens, count)
        self.assertEqual((streamed.usage.cache_read_input_tokens, streamed.usage.output_tokens), (count // 64 * 64, 12))

    def test_a_call_its_result_and_an_answer(self) -> None:
        tools = [{"name": "weather", "input_schema": Place.model_json_schema()}]
        forced = {**self.ask, "max_tokens": 900, "tools": tools, "tool_choice": {"type": "tool", "name": "weather"}}
        with self.client.messages.stream(**forced) as stream:
            first = stream.get_final_message()
        (call,) = first.content
        self.assertEqual((first.stop_reason, call.name), ("tool_use", "weather"))
        self.assertEqual(call.input, self.client.messages.create(**forced).content[0].input)
        Place.model_validate(call.input)
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Snow"}]}
        messages = [*QUESTION, {"role": "assistant", "content": first.content}, result]
        second = self.client.messages.create(**{**self.ask, "messages": messages}, tools=tools)
        self.assertEqual(second.content[0].type, "text")

    def test_each_error_has_its_class(self) -> None:
        cases: list[tuple[Any, dict[str, Any], Any]] = [
            (self.client, {"system": "x" * 9000}, anthropic.BadRequestError),
            (self.client, {"model": "other"}, anthropic.NotFoundError),
            (self.client.with_options(api_key="wrong"), {}, anthropic.AuthenticationError),
        ]
        for client, fields, kind in cases:
            for stream in (False, True):
                with self.subTest(kind=kind, stream=stream):
                    with self.assertRaises(kind) as raised:
                        client.messages.create(**{**self.ask, **fields}, stream=stream)
                    self.assertEqual(raised.exception.body["type"], "error")


class Responses(unittest.TestCase):
    responses = openai.OpenAI(max_retries=0).responses
    ask: dict[str, Any] = {"model": "tiny", "input": QUESTION, "max_output_tokens": 900, "extra_body": SEEDED}

    def test_every_event_is_valid_and_parse_gives_the_class(self) -> None:
        whole = self.responses.parse(**self.ask, text_format=Place)
        self.assertIsInstance(whole.output_parsed, Place)
        with self.responses.stream(**self.ask, text_format=Place) as stream:
            self.assertEqual(stream.get_final_response().output_parsed, whole.output_parsed)
        events = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)
        for event in self.responses.create(**{**self.ask, "max_output_tokens": 5}, stream=True):
            events.validate_python(event.to_dict())

    def test_a_call_and_its_result_follow_a_stored_response(self) -> None:
        tools = [{"type": "function", "name": "weather", "parameters": Place.model_json_schema(), "strict": True}]
        with self.responses.stream(**self.ask, tools=tools, tool_choice={"type": "function", "name": "weather"}) as s:
            first = s.get_final_response()
        (call,) = first.output
        Place.model_validate_json(call.arguments)
        self.assertEqual(self.responses.retrieve(first.id).output[0].arguments, call.arguments)

        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Snow"}
        follow: dict[str, Any] = {"model": "tiny", "tools": tools, "max_output_tokens": 12, "extra_body": SEEDED}
        stored = self.responses.create(**follow, input=[result], previous_response_id=first.id)
        replayed = self.responses.create(**follow, input=[*QUESTION, call, result])
        self.assertEqual(stored.output_text, replayed.output_text)
        self.assertEqual(stored.usage.input_tokens, replayed.usage.input_tokens)

        self.responses.delete(first.id)
        with self.assertRaises(openai.NotFoundError):
            self.responses.retrieve(first.id)
        with self.assertRaises(openai.BadRequestError) as raised:
            self.responses.create(**follow, input=[result], previous_response_id=first.id)
        self.assertEqual(raised.exception.code, "previous_response_not_found")

    def test_a_custom_tool_is_held_to_its_pattern(self) -> None:
        form = {"type": "grammar", "syntax": "regex", "definition": "[a-c]{3}-[0-9]"}
        tools = [{"type": "custom", "name": "code", "format": form}]
        (call,) = self.responses.create(**self.ask, tools=tools, tool_choice={"type": "custom", "name": "code"}).output
        self.assertRegex(call.input, "^[a-c]{3}-[0-9]$")


class Frameworks(unittest.TestCase):
    def test_openai_agents_streams_a_call_and_then_a_typed_answer(self) -> None:
        cities = []

        @agents.function_tool
        def weather(city: Literal["Oslo", "北京"]) -> str:
            cities.append(city)
            return "Snow"

        async def run() -> Any:
            settings = agents.ModelSettings(tool_choice="weather", extra_body=SEEDED)
            agent = agents.Agent(name="A", model="tiny", tools=[weather], model_settings=settings, output_type=Place)
            result = agents.Runner.run_streamed(agent, "Weather?")
            async for _ in result.stream_events():
                pass
            return result.final_output

        self.assertIsInstance(asyncio.run(run()), Place)
        self.assertTrue(cities)

    def test_pydantic_ai_streams_a_typed_answer_from_both_apis(self) -> None:
        async def run(model: str) -> Any:
            settings: Any = {"extra_body": SEEDED, "parallel_tool_calls": False}
            async with pydantic_ai.Agent(model, output_type=Place, model_settings=settings).run_stream("Where?") as run:
                return await run.get_output()

        for model in ("openai:tiny", "anthropic:tiny"):
            with self.subTest(model=model):
                self.assertIsInstance(asyncio.run(run(model)), Place)


if __name__ == "__main__":
    if not unittest.main(argv=sys.argv[:1], exit=False).result.wasSuccessful():
        sys.exit(1)
    print("passed")
