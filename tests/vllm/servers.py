"""Starting, calling and stopping a server on loopback."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path
from typing import Any

# vLLM's first start compiles its kernels, which for FP8 takes many minutes.
START_TIMEOUT_S = 1800
CALL_TIMEOUT_S = 120
STOP_TIMEOUT_S = 10
# Nothing is reported, fetched or served beyond this host.
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


class Server:
    """Both servers take the same flags for their name and address."""

    def __init__(self, name: str, command: list[str], log: Path) -> None:
        port = free_port()
        self.name, self.log, self.url, self.started = name, log, f"http://127.0.0.1:{port}", time.monotonic()
        command = [*command, "--served-model-name=peer", "--host=127.0.0.1", f"--port={port}"]
        with log.open("w") as file:
            environment = os.environ | ENVIRONMENT
            self.process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)

    def complete(self, body: dict[str, Any]) -> Any:
        data, headers = json.dumps(body | {"model": "peer"}).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self.url}/v1/completions", data, headers)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=CALL_TIMEOUT_S
        ) as reply:
            return json.load(reply)

    def answers(self) -> bool:
        if self.process.poll() is not None or time.monotonic() > self.started + START_TIMEOUT_S:
            raise RuntimeError(f"{self.name} did not start: see {self.log}")
        with contextlib.suppress(OSError):
            return bool(self.complete({"prompt": [1, 2, 3], "max_tokens": 2}))
        return False

    def wait(self) -> float:
        """Returns the seconds from its start to its first answer."""
        while not self.answers():
            time.sleep(0.1)
        return time.monotonic() - self.started

    def stop(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(STOP_TIMEOUT_S)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
