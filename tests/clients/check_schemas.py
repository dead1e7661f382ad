"""Asks a mesh for answers in each schema that pydantic and zod write for their own types, and validates them.

Usage: check_schemas.py URL. The model's weights are random, so it wanders through all that a grammar allows.
"""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import re
import sys
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any, Literal

import jsonschema
import openai
import pydantic
import regex
from pydantic import BaseModel, Field

CHOICES = 6
# The schemas with a constraint that is not enforced, and its keyword.
UNENFORCED = {"set": "uniqueItems", "zod.xor": "oneOf", "zod3.set": "uniqueItems"}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: int


class Chain(BaseModel):
    value: bool
    rest: "Chain | None" = Field(None, description="What follows")


# pydantic itself must accept the answers for these.
EXACT: dict[str, Any] = {
    "set": set[int],
    "enum set": frozenset[Colour],
    "enum keys": dict[Colour, int],
    "literal keys": dict[Literal["a", "b"], int],
    "uuid keys": dict[uuid.UUID, bool],
    "pattern keys": dict[Annotated[str, Field(pattern="^a", max_length=4)], bool],
    "long keys": dict[Annotated[str, Field(min_length=2)], bool],
    "counter": collections.Counter[str],
    "tuple": tuple[int, str],
    "empty tuple": tuple[()],
    "path": pathlib.Path,
    "bytes": bytes,
    "base64": pydantic.Base64Bytes,
    "secret": pydantic.SecretStr,
    "date": datetime.date,
    "datetime": datetime.datetime,
    "time": datetime.time,
    "uuid": uuid.UUID,
    "uuid4": pydantic.UUID4,
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "any address": pydantic.IPvAnyAddress,
    "bounds": Annotated[float, Field(gt=0, le=1e308)],
    "multiple": Annotated[int, Field(ge=-50, lt=50, multiple_of=7)],
    "union": int | list[bool] | None,
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "recursion": Chain,
    "json": pydantic.JsonValue,
}
# pydantic asks more of these than their schemas say.
LOOSER: dict[str, Any] = {
    "decimal": decimal.Decimal,
    "money": Annotated[decimal.Decimal, Field(max_digits=12, decimal_places=2)],
    # As pydantic 2.12 writes the same.
    "money with a pattern": Annotated[
        str,
        pydantic.WithJsonSchema(
            {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,10}|(?=[\d.]{1,13}0*$)\d{0,10}\.\d{0,2}0*$)"}
        ),
    ],
    "fraction": fractions.Fraction,
    "complex": complex,
    "timedelta": datetime.timedelta,
    "url": pydantic.HttpUrl,
    "dsn": pydantic.PostgresDsn,
    "email": pydantic.EmailStr,
    "named email": pydantic.NameEmail,
    "network": ipaddress.IPv4Network,
    "regex": re.Pattern,
    "nested json": pydantic.Json[int],
    "size": pydantic.ByteSize,
    "file": pydantic.FilePath,
}


def pattern(_validator: object, expected: str, value: object, _schema: object) -> Iterator[jsonschema.ValidationError]:
    """Python's own `re` has no Unicode properties. `regex` is pinned to a release with our Unicode version."""
    if isinstance(value, str) and not regex.search(expected, value):
        yield jsonschema.ValidationError(f"{value!r} does not match {expected}")


def check(client: openai.OpenAI, bias: dict[str, int], name: str, schema: Any, model: type[BaseModel] | None) -> None:
    def ask(strict: bool) -> list[str]:
        completion = client.chat.completions.create(
            model="tiny",
            messages=[{"role": "user", "content": name}],
            response_format={"type": "json_schema", "json_schema": {"name": "v", "schema": schema, "strict": strict}},
            n=CHOICES,
            seed=1,
            max_tokens=200,
            logit_bias=bias,
        )
        return [choice.message.content or "" for choice in completion.choices if choice.finish_reason == "stop"]

    try:
        answers = ask(strict=True)
        assert name not in UNENFORCED, f"{name} is enforced after all"
    except openai.BadRequestError as refusal:
        assert f"`{UNENFORCED.get(name)}` at #/properties/v" in refusal.message, f"{name}: {refusal.message}"
        answers = ask(strict=False)
    assert answers, f"{name}: no answer was finished"

    kind = jsonschema.validators.extend(jsonschema.validators.validator_for(schema), {"pattern": pattern})
    validator = kind(schema, format_checker=jsonschema.FormatChecker(["date", "ipv4", "ipv6", "uuid", "email"]))
    for answer in answers:
        errors = [
            error for error in validator.iter_errors(json.loads(answer)) if error.validator != UNENFORCED.get(name)
        ]
        assert not errors, f"{name}: {answer!r}: {errors[0].message}"
        if model:
            model.model_validate_json(answer)


def main(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def token(text: str) -> str:
        body = {"prompt": text, "add_special_tokens": False}
        reply: Any = client.post(f"{url}/tokenize", body=body, cast_to=object)
        return str(reply["tokens"][0])

    # Random text seldom ends a string or a list, or has the letters that a pattern waits for.
    bias = {token(text): 4 for text in "]},@.:ac"} | {token(text): 6 for text in '"b'}
    bias |= {token(text): -100 for text in " \n\t"}
    cases: list[tuple[str, Any, type[BaseModel] | None]] = []
    for name, annotation in (EXACT | LOOSER).items():
        model = pydantic.create_model("Answer", __config__={"extra": "forbid"}, v=(annotation, ...))
        cases.append((name, model.model_json_schema(), model if name in EXACT else None))
    zod = json.loads(pathlib.Path(__file__).with_name("zod_schemas.json").read_text())
    cases += [(name, schema, None) for name, schema in zod.items()]

    with ThreadPoolExecutor(4) as threads:
        outcomes = {case[0]: threads.submit(check, client, bias, *case) for case in cases}
    failures = [f"{name}: {error!r}" for name, outcome in outcomes.items() if (error := outcome.exception())]
    assert not failures, "\n".join(failures)
    print(f"passed: {len(cases)} schemas")


if __name__ == "__main__":
    main(sys.argv[1])
