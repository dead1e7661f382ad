"""The loads, as `baton bench serve` sends them: token ids, sampled at temperature 1, and no prompt twice."""

import json
import random
import subprocess
from dataclasses import dataclass, field, replace
from typing import Any

from servers import Server

# Every tokenizer here has ordinary words below this.
PLAIN_TOKENS = 100_000
ROUND_TIMEOUT_S = 600
# vLLM compiles some kernels when it first meets a step of their size.
WARMUP_LENGTHS = (600, 1001, 1024, 1501, 1536, 2001, 2048, 3001, 3072, 4001, 4096, 9001)
WARMUP_TOKENS = 8192

# Random weights hardly ever close a string, so this grammar lasts to the end of every answer.
FIELDS = [f"field_{index}" for index in range(20)]
SCHEMA = {"type": "object", "properties": {name: {"type": "string"} for name in FIELDS}, "required": FIELDS}
STRUCTURED = {"response_format": {"type": "json_schema", "json_schema": {"name": "call", "schema": SCHEMA}}}


@dataclass(frozen=True)
class Workload:
    prompts: int
    concurrency: int
    tokens_in: int
    tokens_out: int
    # What is compared, as a path in the JSON of `bench serve`.
    figure: str
    body: dict[str, Any] = field(default_factory=dict)
    # Each prompt begins with this many more tokens of its own, which the server has been sent before.
    history: int = 0


STEP = "steady.step_ms"
WORKLOADS = {
    "1 stream": Workload(1, 1, 896, 256, STEP),
    "16 streams": Workload(16, 16, 896, 256, STEP),
    "128 streams": Workload(128, 128, 896, 256, STEP),
    "penalty": Workload(128, 128, 896, 256, STEP, {"frequency_penalty": 0.5}),
    "schema": Workload(128, 128, 896, 256, STEP, STRUCTURED),
    "prefill": Workload(32, 8, 4096, 1, "prompt_tokens_per_s"),
    "mixed": Workload(512, 128, 2048, 256, "output_tokens_per_s"),
    "agents": Workload(16, 16, 6400, 400, "output_tokens_per_s", STRUCTURED, history=57_600),
}


def bench(baton: str, server: Server, workload: Workload, seed: int) -> dict[str, Any]:
    flags = {
        "url": server.url,
        "num-prompts": workload.prompts,
        "max-concurrency": workload.concurrency,
        "random-input-len": workload.tokens_in,
        "random-output-len": workload.tokens_out,
        "random-prefix-len": workload.history,
        "random-prefix-count": workload.prompts,
        "vocab-size": PLAIN_TOKENS,
        "temperature": 1,
        "seed": seed,
        "extra-body": json.dumps(workload.body),
    }
    command = [baton, "bench", "serve", "--json", "--warm-prefixes"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    # It fails if any request does, and still prints its figures.
    ended = subprocess.run(command, capture_output=True, text=True, timeout=ROUND_TIMEOUT_S)
    if not ended.stdout:
        raise RuntimeError(ended.stderr)
    return dict(json.loads(ended.stdout))


def warm_up(server: Server) -> None:
    for length in WARMUP_LENGTHS:
        server.complete({"prompt": random.Random(length).choices(range(PLAIN_TOKENS), k=length), "max_tokens": 1})


def rounds(baton: str, server: Server, title: str, count: int) -> list[dict[str, Any]]:
    """Measures a workload, after a short round of as many streams. Both servers get the same prompts."""
    workload, seed = WORKLOADS[title], 1000 * list(WORKLOADS).index(title)
    streams = workload.concurrency
    short = replace(workload, prompts=streams, tokens_in=WARMUP_TOKENS // streams, tokens_out=8, history=0)
    bench(baton, server, short, seed)
    return [bench(baton, server, workload, seed + 1 + index) for index in range(count)]
