"""Logprobs that can be compared. After each prompt a bias forces one token again and again, so all see one sequence."""

import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from servers import Server
from workloads import PLAIN_TOKENS

# The likeliest tokens at each step of a probe.
Logprobs = list[dict[str, float]]

STEPS = 32
COMPARED_TOKENS = 5


@dataclass(frozen=True)
class Probe:
    seed: int
    length: int

    def prompt(self) -> list[int]:
        return random.Random(self.seed).choices(range(PLAIN_TOKENS), k=self.length)

    def forced(self) -> int:
        return random.Random(-1 - self.seed).randrange(PLAIN_TOKENS)


# One changed choice of an expert moves all of a probe's steps, so it takes many probes to tell servers apart.
PROBES = [Probe(seed, length) for seed, length in enumerate([100] * 54 + [4000] * 8 + [30000] * 2)]


def ask(server: Server) -> list[Logprobs]:
    def answer(probe: Probe) -> Logprobs:
        body = {"prompt": probe.prompt(), "max_tokens": STEPS, "temperature": 0, "logprobs": 20}
        body |= {"logit_bias": {probe.forced(): 100}, "return_tokens_as_token_ids": True}
        logprobs = server.complete(body)["choices"][0]["logprobs"]
        if logprobs["tokens"] != [f"token_id:{probe.forced()}"] * STEPS:
            raise RuntimeError(f"{server.name} did not take the forced token")
        return list(logprobs["top_logprobs"])

    with ThreadPoolExecutor(len(PROBES)) as clients:
        return list(clients.map(answer, PROBES))


def distance(found: Logprobs, exact: Logprobs) -> float:
    """The mean gap over a server's likeliest tokens. One that `exact` lacks counts as its least likely."""
    gaps = []
    for step, exact_step in zip(found, exact, strict=True):
        likeliest = sorted(step, key=step.__getitem__, reverse=True)[:COMPARED_TOKENS]
        gaps += [abs(step[token] - exact_step.get(token, min(exact_step.values()))) for token in likeliest]
    return statistics.mean(gaps)
