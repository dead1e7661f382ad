#!/usr/bin/env python3
"""Measures the pause that a client sees when its decode worker is killed, frozen or drained.

Each run starts a router, a prefill worker and two decode workers on loopback, streams one answer, and signals the
worker that has it. Other flags, such as `--device cuda`, go to the workers.

    tests/gaps.py --baton target/release/baton --device cpu --threads 1
"""

import argparse
import itertools
import json
import signal
import statistics
import subprocess
import time
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

FAULTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
TOKENS_BEFORE_FAULT = 40
TOKENS_AFTER_MOVE = 20
PATIENCE_S = 300
HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass
class Run:
    """Times are in seconds."""

    usual_gap: float
    longest_gap: float
    first_token: float
    """With a cold cache, for a prompt as long as the sequence was at the fault. This is the time to recompute."""
    recomputed_tokens: int


@contextmanager
def process(command: list[str]) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(
        [*command, "--port", "0", "--log-level", "error"], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def printed(child: subprocess.Popen[str], prefix: str) -> str:
    for line in child.stdout or ():
        if line.startswith(prefix):
            return line.removeprefix(prefix).strip()
    raise SystemExit("the router did not start")


def workers(url: str) -> list[dict[str, Any]]:
    with HTTP.open(f"{url}/status", timeout=PATIENCE_S) as response:
        return list(json.load(response)["workers"])


def token_times(url: str, prompt_tokens: int, salt: str, max_tokens: int) -> Iterator[float]:
    prompt = [10 + position % 200 for position in range(prompt_tokens)]
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "cache_salt": salt, "stream": True}
    with HTTP.open(f"{url}/v1/completions", json.dumps(body).encode(), timeout=PATIENCE_S) as response:
        for line in response:
            if line.startswith(b'data: {"error"'):
                raise SystemExit(line.decode())
            if line.startswith(b"data: {"):
                yield time.monotonic()


def measure(options: argparse.Namespace, worker_flags: list[str], fault: str) -> Run:
    shared = ["--model", options.model, "--peer-timeout", f"{1000 * options.peer_timeout:.0f}ms"]
    with ExitStack() as stack:
        router = stack.enter_context(process([options.baton, "router", *shared]))
        url = "http://" + printed(router, "http address: ")
        flags = [*shared, "--join", printed(router, "mesh address: "), *worker_flags]
        started = [
            stack.enter_context(process([options.baton, role, *flags])) for role in ("prefill", "decode", "decode")
        ]
        while len(workers(url)) < len(started):
            if any(child.poll() is not None for child in started):
                raise SystemExit("a worker did not start")
            time.sleep(0.1)

        length = options.prompt_tokens + TOKENS_BEFORE_FAULT
        list(token_times(url, length, "warm-up", 1))
        asked = time.monotonic()
        first_token = list(token_times(url, length, "cold", 1))[0] - asked

        stream = token_times(url, options.prompt_tokens, "measured", options.max_tokens)
        times = list(itertools.islice(stream, TOKENS_BEFORE_FAULT // 2))
        before = {worker["pid"]: worker for worker in workers(url)}
        victim = next(child for child in started[1:] if before[child.pid]["running"])
        times += itertools.islice(stream, TOKENS_BEFORE_FAULT // 2)
        victim.send_signal(FAULTS[fault])
        signalled = time.monotonic()

        # A drained worker exits once its stream has moved. The others fall silent for about a peer timeout.
        for now in stream:
            silence = now - max(times[-1], signalled)
            times.append(now)
            if victim.poll() is not None if fault == "drain" else silence > options.peer_timeout / 2:
                break
        else:
            raise SystemExit("the answer ended before it had moved; raise --max-tokens")
        times += itertools.islice(stream, TOKENS_AFTER_MOVE)

        answering = [worker for worker in workers(url) if worker["pid"] in before]
        recomputed = sum(worker["tokens_prefilled"] - before[worker["pid"]]["tokens_prefilled"] for worker in answering)
        gaps = [later - earlier for earlier, later in itertools.pairwise(times)]
        return Run(statistics.median(gaps), max(gaps[TOKENS_BEFORE_FAULT - 1 :]), first_token, recomputed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baton", default="target/release/baton")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt-tokens", type=int, default=500)
    parser.add_argument("--max-tokens", type=int, default=4000)
    parser.add_argument("--peer-timeout", type=float, default=2, help="in seconds")
    parser.add_argument("--runs", type=int, default=5)
    options, worker_flags = parser.parse_known_args()

    print("| Fault | Longest gap, median | Longest gap, worst | Usual gap | Cold first token | Tokens recomputed |")
    print("|---|---|---|---|---|---|")
    for fault in FAULTS:
        runs = [measure(options, worker_flags, fault) for _ in range(options.runs)]
        times = [
            statistics.median(run.longest_gap for run in runs),
            max(run.longest_gap for run in runs),
            statistics.median(run.usual_gap for run in runs),
            statistics.median(run.first_token for run in runs),
        ]
        cells = [fault, *(f"{1000 * value:,.1f} ms" for value in times), max(run.recomputed_tokens for run in runs)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
