#!/usr/bin/env python3
"""Makes a comparison with `baton bench serve`, on two of this machine's cores and with the default model.

    tests/compare.py roles     one prefill and one decode worker, beside two colocated workers
    tests/compare.py aiperf    aiperf's figures beside those of `bench serve`

Other flags go to `bench serve` in the first, and to `baton up` in the second. See docs/benchmarks.md.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHUNK_TOKENS = 128
# While others decode, a worker gives prompts a quarter of --max-num-batched-tokens.
LAYOUTS = {
    "split": "--prefill 1 --decode 1",
    "colocated": f"--prefill 0 --decode 2 --max-num-batched-tokens {4 * CHUNK_TOKENS}",
}
MIXED = "--background-streams 4 --num-prompts 14 --request-rate 0.15 --random-input-len 1024 --random-output-len 16"
ROLES_ROWS = {
    "Running streams: time between tokens, p50 (ms)": "background.itl_ms.p50",
    "Running streams: time between tokens, p99 (ms)": "background.itl_ms.p99",
    "Running streams: longest gap (ms)": "background.itl_ms.max",
    "Running streams: tokens a second": "background.output_tokens_per_s",
    "Long prompts: time to first token, p50 (ms)": "ttft_ms.p50",
    "Long prompts: time to first token, p99 (ms)": "ttft_ms.p99",
    "Long prompts: prompt tokens a second": "prompt_tokens_per_s",
    "Long prompts: output tokens a second": "output_tokens_per_s",
}
# aiperf's inter-token latency is each request's mean, and its inter-chunk latency is each gap.
AIPERF_ROWS = {
    "Requests": ("completed", "request_count.avg"),
    "Prompt tokens": ("prompt_tokens", "total_usage_prompt_tokens.avg"),
    "Output tokens": ("output_tokens", "total_usage_completion_tokens.avg"),
    "Output tokens a second": ("output_tokens_per_s", "output_token_throughput.avg"),
    "Time to first token, mean (ms)": ("ttft_ms.mean", "time_to_first_token.avg"),
    "Time to first token, p99 (ms)": ("ttft_ms.p99", "time_to_first_token.p99"),
    "Time between tokens, p50 (ms)": ("itl_ms.p50", "inter_chunk_latency.p50"),
    "Time between tokens, p99 (ms)": ("itl_ms.p99", "inter_chunk_latency.p99"),
    "Time per output token, mean (ms)": ("tpot_ms.mean", "inter_token_latency.avg"),
    "End to end, mean (ms)": ("e2el_ms.mean", "request_latency.avg"),
}


@contextmanager
def mesh(options: argparse.Namespace, flags: list[str]) -> Iterator[str]:
    command = [options.baton, "up", "--model", options.model, "--port", "0", "--device", "cpu", "--threads", "1"]
    with subprocess.Popen([*command, "--log-level", "error", *flags], stdout=subprocess.PIPE, text=True) as up:
        try:
            lines = (re.search(r"serving at (\S+)\.", line) for line in up.stdout or ())
            yield (next(filter(None, lines), None) or sys.exit("the mesh did not start"))[1]
        finally:
            up.send_signal(signal.SIGINT)


def bench(options: argparse.Namespace, url: str, name: str, flags: list[str]) -> Any:
    command = [options.baton, "bench", "serve", "--url", url, "--json", "--plot", options.out / f"{name}.svg"]
    ended = subprocess.run([*command, "--num-warmups", "1", *flags], stdout=subprocess.PIPE, text=True)
    (options.out / f"{name}.json").write_text(ended.stdout)
    return json.loads(ended.stdout) if ended.returncode == 0 else sys.exit(f"`bench serve` failed\n{ended.stdout}")


def figure(figures: Any, path: str) -> float:
    return float(reduce(lambda part, key: part[key], path.split("."), figures))


def show(first: str, second: str, rows: dict[str, list[float]]) -> None:
    print(f"| | {first} | {second} | Second over first |\n|---|---|---|---|")
    for name, (one, other) in rows.items():
        print(f"| {name} | {one:,.1f} | {other:,.1f} | {other / one:.2f} |")


def roles(options: argparse.Namespace, flags: list[str]) -> None:
    defaults = dict(zip(MIXED.split()[::2], MIXED.split()[1::2], strict=True))
    given = {flag.split("=")[0] for flag in flags}
    workload = [f"{flag}={value}" for flag, value in defaults.items() if flag not in given] + flags
    runs = []
    for name, layout in LAYOUTS.items():
        with mesh(options, layout.split()) as url:
            runs.append(bench(options, url, name, workload))
    rows = {name: [figure(run, path) for run in runs] for name, path in ROLES_ROWS.items()}
    print(runs[0]["workload"], end="\n\n")
    show("1 prefill and 1 decode", f"2 colocated, chunks of {CHUNK_TOKENS}", rows)


def aiperf(options: argparse.Namespace, flags: list[str]) -> None:
    requests, concurrency, tokens_in, tokens_out = options.requests, 4, 128, 64
    # aiperf passes over a token that has no text, as a special one would.
    fields = '{"temperature":0,"ignore_eos":true,"skip_special_tokens":false}'
    ours = f"""--backend openai-chat --num-prompts {requests} --max-concurrency {concurrency}
        --random-input-len {tokens_in} --random-output-len {tokens_out} --extra-body {fields}"""
    # Left to its defaults it would look for GPU exporters and other servers' metrics.
    theirs = f"""profile --endpoint-type chat --streaming --request-count {requests} --concurrency {concurrency}
        --isl {tokens_in} --osl {tokens_out} --extra-inputs {fields} --warmup-request-count 1
        --use-server-token-count --random-seed 0 --ui none --no-gpu-telemetry --no-server-metrics"""
    # One worker leaves the other core to the client, so that the client's own load is not what is compared.
    with mesh(options, ["--prefill", "0", "--no-enable-prefix-caching", *flags]) as url:
        own = bench(options, url, "bench-serve", ours.split())
        places = ["--url", url, "--model", options.model, "--artifact-dir", options.out]
        with (options.out / "aiperf.log").open("w") as log:
            ended = subprocess.run([options.aiperf, *theirs.split(), *places], stdout=log, stderr=log)
    if ended.returncode != 0:
        sys.exit(f"aiperf failed; see {log.name}")
    other = json.loads((options.out / "profile_export_aiperf.json").read_text())
    show("`bench serve`", "aiperf", {name: [figure(own, a), figure(other, b)] for name, (a, b) in AIPERF_ROWS.items()})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("comparison", choices=["roles", "aiperf"])
    parser.add_argument("--baton", default="target/release/baton")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--aiperf", default="aiperf")
    parser.add_argument("--requests", type=int, default=20, help="for each client, beside aiperf")
    parser.add_argument("--out", type=Path, default="target/compare", help="a folder for the plots and full figures")
    options, flags = parser.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    try:
        {"roles": roles, "aiperf": aiperf}[options.comparison](options, flags)
    except FileNotFoundError as error:
        sys.exit(f"there is no {error.filename}; see --help")


if __name__ == "__main__":
    main()
