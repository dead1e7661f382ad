"""Drives OpenAI's Python package against a mesh that serves a small random model as `tiny`, with the key `secret`.

Usage: check_openai.py MESH_URL ROUTER_WITHOUT_WORKERS_URL ROUTER_THAT_WAITS_FOR_PREFILL_URL
"""

import json
import queue
import sys
import threading
import unittest
from typing import Any, Literal

import openai
import pydantic

MESH, WITHOUT_WORKERS, WITHOUT_PREFILL = sys.argv[1:]
QUESTION: list[Any] = [{"role": "user", "content": "What is the weather in Oslo?"}]
ASK: dict[str, Any] = {"model": "tiny", "messages": QUESTION, "seed": 1}
# A random model may stop at once, or never.
SHORT: dict[str, Any] = {**ASK, "max_completion_tokens": 12, "extra_body": {"ignore_eos": True}}


def connect(url: str, key: str = "secret") -> Any:
    direct = openai.DefaultHttpxClient(trust_env=False, headers={"connection": "close"})
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0, http_client=direct)


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "北京"]
    days: int = pydantic.Field(ge=1, le=7)


class Forecast(pydantic.BaseModel):
    place: Place
    rain: bool | None
    note: str = pydantic.Field(max_length=8)


class Client(unittest.TestCase):
    client = connect(MESH)
    chat = client.chat.completions

    def test_the_model_is_listed(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], ["tiny"])

    def test_a_stream_adds_up_to_the_whole_answer_and_its_usage(self) -> None:
        whole = self.chat.create(**SHORT)
        *chunks, last = self.chat.create(**SHORT, stream=True, stream_options={"include_usage": True})
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        self.assertEqual(text, whole.choices[0].message.content)
        self.assertEqual((chunks[-1].choices[0].finish_reason, whole.usage.completion_tokens), ("length", 12))
        self.assertEqual((last.choices, last.usage), ([], whole.usage))

    def test_choices_differ_and_stream_apart(self) -> None:
        whole = [choice.message.content for choice in self.chat.create(**SHORT, n=3).choices]
        self.assertEqual(len(set(whole)), 3)
        with self.chat.stream(**SHORT, n=3) as stream:
            stream.until_done()
            self.assertEqual([choice.message.content for choice in stream.current_completion_snapshot.choices], whole)

    def test_a_greedy_token_leads_its_alternatives(self) -> None:
        tokens = self.chat.create(**SHORT, temperature=0, logprobs=True, top_logprobs=5).choices[0].logprobs.content
        self.assertEqual([len(token.top_logprobs) for token in tokens], [5] * 12)
        for token in tokens:
            self.assertEqual((token.token, token.logprob), (token.top_logprobs[0].token, token.top_logprobs[0].logprob))

    def test_a_prompt_is_scored(self) -> None:
        choice = self.client.completions.create(model="tiny", prompt="Hi", echo=True, logprobs=1, max_tokens=0).choices[
            0
        ]
        self.assertEqual((choice.text, choice.logprobs.tokens), ("Hi", ["H", "i"]))
        self.assertIsNone(choice.logprobs.token_logprobs[0])
        self.assertLess(choice.logprobs.token_logprobs[1], 0)

    def test_a_forced_call_and_its_follow_up(self) -> None:
        tools = [openai.pydantic_function_tool(Place, name="weather"), openai.pydantic_function_tool(Forecast)]
        forced = {**ASK, "tools": tools, "tool_choice": {"type": "function", "function": {"name": "weather"}}}
        first = self.chat.create(**forced)
        (call,) = first.choices[0].message.tool_calls
        self.assertEqual((first.choices[0].finish_reason, call.function.name), ("tool_calls", "weather"))
        place = Place.model_validate_json(call.function.arguments)

        with self.chat.stream(**forced) as stream:
            (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
        self.assertEqual(streamed.function.parsed_arguments, place)

        messages = [*QUESTION, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Snow"}]
        second = self.chat.create(
            **{**SHORT, "messages": messages, "extra_body": {"return_token_ids": True}}, tools=tools
        )
        prompt = self.client.post(f"{MESH}/detokenize", body={"tokens": second.prompt_token_ids}, cast_to=object)
        self.assertIn(json.dumps(place.model_dump(), ensure_ascii=False), prompt["prompt"])
        self.assertIn("Snow", prompt["prompt"])

    def test_parse_gives_the_class(self) -> None:
        for choice in self.chat.parse(**ASK, n=4, response_format=Forecast).choices:
            self.assertIsInstance(choice.message.parsed, Forecast)
        with self.assertRaises(openai.LengthFinishReasonError):
            self.chat.parse(**SHORT, response_format=Forecast)

    def test_each_error_has_its_class(self) -> None:
        cases: list[tuple[Any, dict[str, Any], Any, str | None]] = [
            (self.client, {"temperature": 3}, openai.BadRequestError, None),
            (self.client, {"max_completion_tokens": 10**9}, openai.BadRequestError, "context_length_exceeded"),
            (connect(MESH, "wrong"), {}, openai.AuthenticationError, "invalid_api_key"),
            (self.client, {"model": "other"}, openai.NotFoundError, "model_not_found"),
            (connect(WITHOUT_WORKERS), {}, openai.InternalServerError, "no_worker"),
        ]
        for client, fields, kind, code in cases:
            for stream in (False, True):
                with self.subTest(fields=fields, code=code, stream=stream):
                    with self.assertRaises(kind) as raised:
                        client.chat.completions.create(**{**SHORT, **fields}, stream=stream)
                    self.assertEqual(raised.exception.code, code)

    def test_a_full_queue_is_a_rate_limit(self) -> None:
        """Nine requests of 1,024 sequences overfill the queue, as they wait for a prefill worker that never comes."""
        completions = connect(WITHOUT_PREFILL).completions

        def flood() -> None:
            try:
                completions.create(model="tiny", prompt=["Once upon a time"] * 8, n=128)
            except openai.APIError as error:
                errors.put(error)

        errors: queue.Queue[Exception] = queue.Queue()
        for _ in range(9):
            threading.Thread(target=flood, daemon=True).start()
        self.assertIsInstance(errors.get(), openai.RateLimitError)


if __name__ == "__main__":
    if not unittest.main(argv=sys.argv[:1], exit=False).result.wasSuccessful():
        sys.exit(1)
    print("passed")
