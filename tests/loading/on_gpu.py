#!/usr/bin/env python3
"""Times a start, a peer's load, a sleep and a wake on one GPU, and checks that none of them changes an answer.

    tests/loading/on_gpu.py --baton target/release/baton

It needs 72 GB of the card, 75 GB of host memory, and 37 GB for its checkpoints. It fails if an answer differs.
"""

import argparse
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rig import TIMEOUT_S, Process, call, environment, write_checkpoints

SERVING = "is serving at http://"
# Leaves room for two workers.
SMALL_POOL = ["--kv-cache-tokens", "16384"]


def answer(address: str, tokens: int = 16) -> Any:
    """The prompt is less than a page, so nothing comes from a cache."""
    request = {"prompt": list(range(100, 150)), "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
    choice = call(address, "/v1/completions", request | {"logprobs": 0, "return_token_ids": True})["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


class Bench:
    def __init__(self, baton: Path, device: str, home: Path) -> None:
        self.baton, self.device, self.home = baton, device, home
        self.lines: list[str] = []
        self.has_failed = False

    def note(self, line: str) -> None:
        print("==", line, flush=True)
        self.lines.append(line)

    def check(self, claim: str, found: object, expected: object) -> None:
        self.has_failed |= found != expected
        self.note(f"{claim}: yes" if found == expected else f"{claim}: NO, {found} and not {expected}")

    def engine(self, command: str, model: Path, *flags: object) -> Process:
        return Process(self.baton, self.home, command, "--model", model, "--device", self.device, *flags)

    def order(self, address: str, *words: object) -> float:
        started, command = time.monotonic(), [str(word) for word in (self.baton, *words, "--url", address)]
        subprocess.run(command, env=environment(self.home), check=True, timeout=TIMEOUT_S)
        return time.monotonic() - started

    def used_mib(self) -> int:
        query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return 0 if self.device == "cpu" else int(subprocess.check_output(query))

    def start_and_sleep(self, model: Path) -> None:
        for kind in ("first", "warm"):
            with self.engine("up", model, "--prefill", 0) as up:
                address = up.printed(SERVING)
                answer(address, tokens=1)
                self.note(f"{kind} start, to the first answer: {up.seconds():.2f} s")
                if kind == "first":
                    continue
                before, awake = answer(address), self.used_mib()
                self.check("an answer repeats", answer(address), before)
                seconds = self.order(address, "sleep")
                asleep = self.used_mib()
                self.note(f"sleep: {seconds:.2f} s, from {awake} to {asleep} MiB of the card")
                self.note(f"wake: {self.order(address, 'wake'):.2f} s")
                self.check("the same answer after a wake", answer(address), before)

    def peers_and_update(self, bare: Path, old: Path, new: Path) -> None:
        with ExitStack() as stack:
            router = stack.enter_context(Process(self.baton, self.home, "router", "--model", old))
            address, join = router.printed("http address: "), router.printed("mesh address: ")

            def worker(model: Path, kind: str) -> Process:
                process = stack.enter_context(self.engine("decode", model, "--join", join, *SMALL_POOL))
                process.printed("joined as: ")
                self.note(f"a worker {kind} is ready: {process.seconds():.2f} s")
                return process

            first = worker(old, "with files")
            before = answer(address)
            workers = [worker(bare, "with only a peer")]
            first.stop()
            self.check("the same answer from a peer's weights", answer(address), before)

            workers.append(worker(bare, "with only that one as its peer"))
            self.note(f"update of two workers: {self.order(address, 'update', '--model', new):.2f} s")
            sources = {it["pid"]: it["weights_from"] for it in call(address, "/status")["workers"]}
            self.check("only one read the files", sorted(sources.values()), ["folder", "peer"])
            next(it for it in workers if sources[it.child.pid] != "peer" or it is workers[-1]).stop()
            after = answer(address)
            self.check("the update changed the answer", after != before, True)
        with self.engine("up", new, "--prefill", 0, *SMALL_POOL) as up:
            self.check("the same answer as from a start with those weights", after, answer(up.printed(SERVING)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baton", type=Path, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--layers", type=int, help="fewer than the model's 27")
    parser.add_argument("--folder", help="where the checkpoints go; by default /dev/shm, if that has room")
    args = parser.parse_args()
    place = args.folder or ("/dev/shm" if shutil.disk_usage("/dev/shm").free > 38e9 else None)
    with tempfile.TemporaryDirectory(dir=place) as name:
        folder, started = Path(name), time.monotonic()
        bench = Bench(args.baton.absolute(), args.device, folder / "other")
        bare, old, new = write_checkpoints(folder, args.layers, versions=2)
        bench.note(f"checkpoints written to {folder.parent}: {time.monotonic() - started:.1f} s")
        try:
            if args.device != "cpu":
                # CUDA's own libraries must be in the system's cache too.
                with bench.engine("up", bare, "--prefill", 0, "--load-format", "dummy") as up:
                    answer(up.printed(SERVING), tokens=1)
            bench.home = folder / "home"
            bench.start_and_sleep(old)
            bench.peers_and_update(bare, old, new)
        finally:
            print("", *bench.lines, f"in all: {time.monotonic() - started:.0f} s", sep="\n")
    raise SystemExit(bench.has_failed)


if __name__ == "__main__":
    main()
