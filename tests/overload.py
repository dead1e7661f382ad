#!/usr/bin/env python3
"""Floods a router whose heap is capped with every kind of costly request at once, beside a bystander.

    tests/overload.py target/release/baton --times 10

It starts `baton up` on loopback with a tiny checkpoint. It passes if the router lives, `/health` always answers, every
stream of the bystander's is whole, and all of the router's memory for requests comes back afterwards.
"""

import argparse
import http.client
import json
import random
import resource
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

MODEL = Path(__file__).parent / "reference/models/deepseek_v3"
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
BODY_MAX = 8 << 20
HEALTH_TIMEOUT_S = 5
STREAM_TOKENS = 200


@dataclass
class Load:
    """One kind of request, and how many clients send it in a flood of size 1."""

    name: str
    path: str
    body: bytes
    clients: int = 1
    reads: bool = True
    withheld_bytes: int = 0


def token_ids(count: int) -> list[int]:
    return random.Random(count).choices(range(6, 288), k=count)


def loads() -> list[Load]:
    def body(**fields: object) -> bytes:
        return json.dumps({"ignore_eos": True} | fields).encode()

    hello = [{"role": "user", "content": "hi"}]
    objects = b'{"max_tokens":1,"messages":[{"role":"user","content":"hi","metadata":[%s0]}]}'
    described = {"type": "string", "description": "d" * 250_000}
    optional = {"type": "object", "properties": {f"k{i}": {"type": "integer"} for i in range(1024)}}
    return [
        Load("logprobs", CHAT, body(messages=hello, n=128, max_tokens=1000, logprobs=True, top_logprobs=20)),
        Load("prompt logprobs", TEXT, body(prompt=token_ids(780), n=128, max_tokens=1, prompt_logprobs=20)),
        Load("8 MiB of objects", CHAT, objects % (b'{"":0},' * (BODY_MAX // 7 - 20)), clients=4),
        Load("1 MiB of objects", CHAT, objects % (b'{"":0},' * (BODY_MAX // 56)), clients=4),
        Load("slow upload", TEXT, b" " * BODY_MAX, clients=40, withheld_bytes=1),
        Load("grammar copies", TEXT, body(prompt=[token_ids(70)] * 8, n=128, max_tokens=2000, guided_json=described)),
        Load("unread tokens", "/tokenize", body(prompt="a" * 500_000, return_token_strs=True), clients=6, reads=False),
        Load("unread stream", TEXT, body(prompt="hi", max_tokens=8000, logprobs=20, stream=True), reads=False),
        Load("many choices", TEXT, body(prompt=["hi"] * 8, n=128, max_tokens=500)),
        Load("long prompt", TEXT, body(prompt=token_ids(12_000), max_tokens=1)),
        Load("scored prompt", TEXT, body(prompt=token_ids(8000), max_tokens=1, prompt_logprobs=0)),
        Load("full queue", TEXT, body(prompt=["hi"] * 1024, max_tokens=4000), clients=8),
        Load("optional properties", TEXT, body(prompt="hi", max_tokens=30, guided_json=optional)),
        Load("regex", TEXT, body(prompt="hi", max_tokens=60, n=63, guided_regex=r"(\w+\s?){1,200}")),
    ]


@dataclass
class Run:
    port: int
    flood_key: str
    stop: threading.Event = field(default_factory=threading.Event)
    sockets: set[socket.socket] = field(default_factory=set)
    outcomes: Counter[tuple[str, str]] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    longest_s: dict[str, float] = field(default_factory=dict)

    def ask(self, path: str, body: object = None, timeout: float = 120) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=timeout)
        headers = {"x-api-key": "bystander", "connection": "close"}
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None, headers)
        return connection.getresponse()

    def memory_held(self) -> float:
        lines = self.ask("/metrics").read().decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith("baton_request_memory_bytes "))

    def waited(self, what: str, since: float) -> None:
        self.longest_s[what] = max(self.longest_s.get(what, 0), time.monotonic() - since)

    def flood(self, load: Load) -> None:
        """Sends the request again a second after each answer, as a client that retries does."""
        head = f"POST {load.path} HTTP/1.1\r\nx-api-key: {self.flood_key}\r\ncontent-length: {len(load.body)}\r\n\r\n"
        while not self.stop.is_set():
            with socket.socket() as link:
                self.sockets.add(link)
                try:
                    if not load.reads:
                        link.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
                    link.connect(("127.0.0.1", self.port))
                    link.sendall(head.encode())
                    link.sendall(memoryview(load.body)[: len(load.body) - load.withheld_bytes])
                    reply = http.client.HTTPResponse(link)
                    reply.begin()
                    self.outcomes[load.name, str(reply.status)] += 1
                    if not load.reads and reply.status == 200:
                        self.stop.wait()
                    while reply.read(1 << 20):
                        pass
                except (OSError, http.client.HTTPException):
                    self.outcomes[load.name, "unfinished" if self.stop.is_set() else "cut off"] += 1
                self.sockets.discard(link)
            self.stop.wait(1)

    def check_health(self) -> None:
        started = time.monotonic()
        assert self.ask("/health", timeout=HEALTH_TIMEOUT_S).status == 200, "/health failed"
        self.waited("/health", started)
        self.stop.wait(0.2)

    def stream(self) -> None:
        last, tokens, line = time.monotonic(), 0, b""
        body = {"prompt": "hi", "max_tokens": STREAM_TOKENS, "ignore_eos": True, "return_token_ids": True}
        reply = self.ask(TEXT, body | {"stream": True})
        assert reply.status == 200, f"the bystander got {reply.status} {reply.read().decode()}"
        for line in (line for line in reply if line.startswith(b"data: {")):
            self.waited("the bystander's next token" if tokens else "the bystander's first token", last)
            last = time.monotonic()
            tokens += sum(len(choice["token_ids"] or []) for choice in json.loads(line[6:]).get("choices", []))
        assert tokens == STREAM_TOKENS, f"the bystander's stream ended after {tokens} tokens, with {line!r}"
        self.outcomes["bystander", "200"] += 1

    def repeat(self, check: Callable[[], None]) -> None:
        while not self.stop.is_set():
            try:
                check()
            except (AssertionError, OSError, http.client.HTTPException) as error:
                self.failures.append(f"{check.__name__}: {error!r}")
                self.stop.wait(1)


def overload(run: Run, times: int, seconds: float) -> None:
    watchers = [threading.Thread(target=run.repeat, args=[check]) for check in (run.check_health, run.stream)]
    clients = [threading.Thread(target=run.flood, args=[it]) for it in loads() for _ in range(it.clients * times)]
    for thread in watchers + clients:
        thread.start()
    time.sleep(seconds)
    run.stop.set()
    while any(client.is_alive() for client in clients):
        for link in list(run.sockets):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)
        time.sleep(0.1)
    for thread in watchers:
        thread.join()
    deadline = time.monotonic() + 120
    while (held := run.memory_held()) and time.monotonic() < deadline:
        time.sleep(0.5)
    if held:
        run.failures.append(f"requests still hold {held:.0f} bytes")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("baton", type=Path)
    parser.add_argument("--times", type=int, default=1, help="how many floods at once")
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--heap-mib", type=int, default=1024)
    parser.add_argument("--one-tenant", action="store_true", help="the flood has the bystander's key")
    options = parser.parse_args()

    flags = "--port 0 --device cpu --threads 1 --peer-timeout 60s --api-key bystander --api-key flood"
    with tempfile.TemporaryFile("w+") as log:
        command = [options.baton.resolve(), "up", "--model", MODEL, *flags.split()]
        up = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)
        try:
            assert up.stdout
            welcome = next(line for line in up.stdout if line.startswith("Baton is serving"))
            run = Run(int(welcome.split(":")[2].split(".")[0]), "bystander" if options.one_tenant else "flood")
            lists = Path(f"/proc/{up.pid}/task").glob("*/children")
            children = [Path("/proc", pid) for listed in lists for pid in listed.read_text().split()]
            router = next(child for child in children if "\0router\0" in (child / "cmdline").read_text())
            resource.prlimit(int(router.name), resource.RLIMIT_DATA, (options.heap_mib << 20,) * 2)
            overload(run, options.times, options.seconds)
            if router.exists():
                print(*(line for line in (router / "status").read_text().splitlines() if line.startswith("VmHWM")))
            else:
                run.failures.append("the router died")
        finally:
            up.kill()
            up.wait()
            log.seek(0)
            print(*[line for line in log if " INFO " not in line][:20], sep="", end="")

    for name in sorted({name for name, _ in run.outcomes}):
        counts = sorted((outcome, count) for (kind, outcome), count in run.outcomes.items() if kind == name)
        print(f"{name:20}", ", ".join(f"{count} x {outcome}" for outcome, count in counts))
    for what, seconds in run.longest_s.items():
        print(f"the longest wait for {what}: {seconds:.2f} s")
    for failure, count in Counter(run.failures).items():
        print(f"FAILED {count} x {failure}")
    return 1 if run.failures else 0


if __name__ == "__main__":
    sys.exit(main())
