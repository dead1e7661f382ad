#!/usr/bin/env python3
"""Measures Baton beside vLLM on one GPU, over HTTP, with the same random checkpoints and the same load.

    tests/vllm/beside_vllm.py                                       every model and workload
    tests/vllm/beside_vllm.py --models v2-lite --workloads schema   some of them
    tests/vllm/beside_vllm.py --models                              only the table, from the results so far

Run it with the Python that vLLM is installed in. See docs/benchmarks.md.
"""

import argparse
import json
import shlex
import signal
import statistics
import subprocess
import sys
from dataclasses import dataclass
from functools import reduce
from pathlib import Path
from typing import Any

import probes
from servers import Server
from workloads import WORKLOADS, rounds, warm_up

SERVERS = ("baton", "vllm")
LOGPROBS = "logprobs"
USUAL = ("1 stream", "128 streams", "prefill")


@dataclass(frozen=True)
class Model:
    workloads: tuple[str, ...]
    # Both servers get these, and otherwise keep their defaults.
    flags: tuple[str, ...] = ("--max-model-len=32768",)


# For a hybrid model vLLM caches prefixes only if it is asked to, and then cuts each prompt's chunks at its pages. So
# it is asked in a start of its own, for the workloads that have a history.
CACHING = "--enable-prefix-caching"
MODELS = {
    "qwen3.5-35b-fp8": Model((*USUAL, "agents"), ("--max-model-len=65536", "--language-model-only")),
    "llama-3.1-8b": Model(USUAL),
    "v2-lite": Model((*USUAL, "schema", "penalty", "16 streams", LOGPROBS, "mixed")),
}


def load(out: Path, model: str, source: str) -> dict[str, Any]:
    path = out / f"{model}.{source}.json"
    return dict(json.loads(path.read_text())) if path.exists() else {}


def record(out: Path, model: str, source: str, title: str, result: Any) -> None:
    """Each result is saved as it comes, so a failure keeps those before it."""
    (out / f"{model}.{source}.json").write_text(json.dumps(load(out, model, source) | {title: result}))


def prepare(options: argparse.Namespace, model: str) -> None:
    """This has a process of its own, so that torch has left the GPU when the servers start."""
    import float32
    import shapes

    folder, shape = options.checkpoints / model, shapes.SHAPES[model]()
    if not (folder / "model.safetensors.index.json").exists():
        shapes.write_description(shape, folder)
        shapes.write_weights(shape, folder)
    if LOGPROBS in MODELS[model].workloads and LOGPROBS in options.workloads:
        record(options.out, model, "float32", LOGPROBS, float32.logprobs(folder))


def start(options: argparse.Namespace, model: str, name: str, caching: bool) -> Server:
    program, flags = {
        "baton": ([options.baton], options.baton_flags),
        "vllm": (shlex.split(options.vllm), f"--enable-prompt-tokens-details {options.vllm_flags}"),
    }[name]
    command = [*program, "serve", str(options.checkpoints / model), *MODELS[model].flags, *shlex.split(flags)]
    if caching:
        return Server(name, [*command, CACHING], options.out / f"{model}.{name}.caching.log")
    return Server(name, command, options.out / f"{model}.{name}.log")


def measure(options: argparse.Namespace, model: str, server: Server, title: str) -> None:
    result: Any = probes.ask(server) if title == LOGPROBS else rounds(options.baton, server, title, options.rounds)
    record(options.out, model, server.name, title, result)
    print(f"{model}, {server.name}, {title}:", "done" if title == LOGPROBS else cell(result, title), flush=True)


def figures(results: list[Any], title: str) -> list[float]:
    path = WORKLOADS[title].figure.split(".")
    found = (reduce(lambda part, key: part and part[key], path, result) for result in results)
    return [figure for figure in found if figure]


def cell(results: list[Any], title: str) -> str:
    """The median and range of a figure, and whatever makes it doubtful."""
    if not (values := figures(results, title)):
        return ""
    form = ",.0f" if min(values) >= 100 else ".2f"
    notes = [f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"]
    total = {key: sum(one[key] for one in results) for key in ("failed", "short", "cached_tokens", "prompt_tokens")}
    notes += [f"{total[flaw]} {flaw}" for flaw in ("failed", "short") if total[flaw]]
    if total["cached_tokens"]:
        notes.append(f"{total['cached_tokens'] / total['prompt_tokens']:.0%} cached")
    return ", ".join(notes)


def report(out: Path) -> None:
    print("| Model | Workload | Figure | Baton | vLLM | Speed over vLLM's |\n|---|---|---|---|---|---|")
    for model in MODELS:
        results = [load(out, model, name) for name in SERVERS]
        for title, workload in WORKLOADS.items():
            both = [result.get(title, []) for result in results]
            ours, theirs = (figures(one, title) for one in both)
            speed = ""
            if ours and theirs:
                ratio = statistics.median(ours) / statistics.median(theirs)
                speed = f"{1 / ratio if workload.figure.endswith('_ms') else ratio:.2f}"
            if ours or theirs:
                print("|", " | ".join([model, title, workload.figure, *(cell(one, title) for one in both), speed]), "|")
        exact = load(out, model, "float32").get(LOGPROBS)
        if exact and any(LOGPROBS in result for result in results):
            gaps = [list(map(probes.distance, result.get(LOGPROBS, []), exact)) for result in results]
            means = [f"{statistics.mean(own):.3f}" if own else "" for own in gaps]
            closer = sum(ours < theirs for ours, theirs in zip(*gaps, strict=False))
            verdict = f"closer on {closer} prompts of {len(exact)}" if all(gaps) else ""
            print("|", " | ".join([model, LOGPROBS, "distance from float32", *means, verdict]), "|")


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    titles = [*WORKLOADS, LOGPROBS]
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--workloads", nargs="*", choices=titles, default=titles)
    parser.add_argument("--servers", nargs="*", choices=SERVERS, default=SERVERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--baton", default="target/release/baton")
    parser.add_argument("--vllm", default="vllm", help="the command that comes before `serve`")
    parser.add_argument("--baton-flags", default="", help="more flags, as one word")
    parser.add_argument("--vllm-flags", default="", help="likewise, such as --vllm-flags=--api-server-count=4")
    parser.add_argument("--checkpoints", type=Path, default="target/vllm/checkpoints", help="83 GB for all models")
    parser.add_argument("--out", type=Path, default="target/vllm", help="a folder for the logs and every figure")
    parser.add_argument("--prepare", choices=MODELS, help=argparse.SUPPRESS)
    return parser.parse_args(arguments)


def compare(options: argparse.Namespace, model: str, name: str) -> None:
    titles = [title for title in MODELS[model].workloads if title in options.workloads]
    with_history = [title for title in titles if name == "vllm" and title != LOGPROBS and WORKLOADS[title].history]
    plain = [title for title in titles if title not in with_history]
    for caching, group in ((False, plain), (True, with_history)):
        if not group:
            continue
        server = start(options, model, name, caching)
        try:
            record(options.out, model, name, "caching_start_s" if caching else "start_s", server.wait())
            warm_up(server)
            for title in group:
                measure(options, model, server, title)
        finally:
            server.stop()


def main() -> None:
    options, failed = parse(sys.argv[1:]), False
    options.out.mkdir(parents=True, exist_ok=True)
    if options.prepare:
        return prepare(options, options.prepare)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))
    for model in options.models:
        if not set(MODELS[model].workloads) & set(options.workloads):
            continue
        if subprocess.run([sys.executable, *sys.argv, "--prepare", model]).returncode:
            sys.exit(f"the checkpoint of {model} could not be made")
        for name in options.servers:
            try:
                compare(options, model, name)
            except (OSError, RuntimeError, subprocess.TimeoutExpired) as error:
                print(f"{model}, {name}: {error}", file=sys.stderr)
                failed = True
    report(options.out)
    sys.exit(int(failed))


if __name__ == "__main__":
    main()
