#!/usr/bin/env python3
"""Measures what one client's heavy request costs another client. Other flags go to `baton up`.

tests/turns.py --baton target/release/baton --device cpu --threads 1
"""

import argparse
import http.client
import json
import random
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

TIMEOUT_S = 300
SMALL = {"prompt": "hello", "max_tokens": 1}


@contextmanager
def mesh(command: list[str]) -> Iterator[str]:
    """Yields the router's address."""
    with subprocess.Popen([*command, "--port", "0", "--log-level", "error"], stdout=subprocess.PIPE, text=True) as up:
        try:
            lines = (line for line in up.stdout or () if "is serving at http://" in line)
            line = next(lines, None)
            if line is None:
                raise SystemExit("the mesh did not start")
            yield line.split("http://")[1].split()[0].rstrip(".")
        finally:
            up.terminate()


def send(address: str, body: dict[str, Any]) -> http.client.HTTPConnection:
    """Closing the connection cancels the request."""
    connection = http.client.HTTPConnection(address, timeout=TIMEOUT_S)
    connection.request("POST", "/v1/completions", json.dumps(body))
    return connection


def seconds_for(address: str, body: dict[str, Any]) -> float:
    started = time.monotonic()
    with closing(send(address, body)) as connection:
        response = connection.getresponse()
        reply = response.read()
    if response.status != 200:
        raise SystemExit(reply.decode())
    return time.monotonic() - started


def long_prompt(tokens: int) -> dict[str, Any]:
    """One that no worker has cached."""
    return {"prompt": [random.randrange(10, 200) for _ in range(tokens)], "max_tokens": 1}


def behind_choices(address: str) -> list[float]:
    greedy = {"prompt": ["hi"] * 8, "n": 128, "max_tokens": 500, "ignore_eos": True}
    waits = []
    with closing(send(address, greedy)):
        for _ in range(10):
            time.sleep(0.3)
            waits.append(seconds_for(address, SMALL))
    return waits


def behind_long_prompt(address: str) -> list[float]:
    """Asks throughout, since the prompt's last chunks take longest."""
    waits = []
    with ThreadPoolExecutor() as pool:
        long = pool.submit(seconds_for, address, long_prompt(12_000))
        while not long.done():
            time.sleep(0.05)
            waits.append(seconds_for(address, SMALL))
        long.result()
    return waits


def rate_beside(address: str, body: dict[str, Any]) -> float:
    """The tokens a second that a stream gets while `body` is served."""
    stream = {"prompt": "hi", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    with closing(send(address, stream)) as connection, ThreadPoolExecutor() as pool:
        events = (line for line in connection.getresponse() if line.startswith(b"data: {"))
        next(events)
        other, tokens = pool.submit(seconds_for, address, body), 0
        while not other.done():
            next(events)
            tokens += 1
        return tokens / other.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baton", default="target/release/baton")
    parser.add_argument("--model", default=str(Path(__file__).parent / "reference/models/deepseek_v3"))
    parser.add_argument("--runs", type=int, default=3)
    options, flags = parser.parse_known_args()
    runs = range(options.runs)

    with mesh([options.baton, "up", "--model", options.model, *flags]) as address:
        seconds_for(address, SMALL)
        print("| A one-token request | Median | Worst |\n|---|---|---|")
        for name, waits in (
            ("Alone", [seconds_for(address, SMALL) for _ in range(10)]),
            ("Behind a 12,000-token prompt", [wait for _ in runs for wait in behind_long_prompt(address)]),
            ("Behind 1,024 choices", [wait for _ in runs for wait in behind_choices(address)]),
        ):
            print(f"| {name} | {1000 * statistics.median(waits):,.0f} ms | {1000 * max(waits):,.0f} ms |", flush=True)

        print("\n| A stream beside an 8,000-token prompt | Tokens a second |\n|---|---|")
        for name, fields in (("Plain", {}), ("With `prompt_logprobs`", {"prompt_logprobs": 0})):
            rate = statistics.median(rate_beside(address, long_prompt(8000) | fields) for _ in runs)
            print(f"| {name} | {rate:,.0f} |", flush=True)


if __name__ == "__main__":
    main()
