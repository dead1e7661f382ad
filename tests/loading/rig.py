"""A checkpoint of DeepSeek-V2-Lite's shape, and a Baton process to load it. It needs only the standard library."""

import json
import math
import os
import random
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

Json = dict[str, Any]
Tensor = tuple[str, list[int]]

CONFIG = Path(__file__).parent.parent / "reference/v2-lite/config.json"
# As on the hub, where that makes four files.
SHARD_BYTES = 8_600_000_000
POOL_BYTES = 64 << 20
TIMEOUT_S = 300


def tensors(config: Json) -> Iterator[Tensor]:
    hidden, heads, rank = config["hidden_size"], config["num_attention_heads"], config["kv_lora_rank"]
    nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]

    def mlp(name: str, width: int) -> Iterator[Tensor]:
        yield f"{name}.gate_proj", [width, hidden]
        yield f"{name}.up_proj", [width, hidden]
        yield f"{name}.down_proj", [hidden, width]

    yield "model.embed_tokens", [config["vocab_size"], hidden]
    yield "lm_head", [config["vocab_size"], hidden]
    yield "model.norm", [hidden]
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        yield f"{layer}.input_layernorm", [hidden]
        yield f"{layer}.post_attention_layernorm", [hidden]
        yield f"{layer}.self_attn.q_proj", [heads * (nope + rope), hidden]
        yield f"{layer}.self_attn.kv_a_proj_with_mqa", [rank + rope, hidden]
        yield f"{layer}.self_attn.kv_a_layernorm", [rank]
        yield f"{layer}.self_attn.kv_b_proj", [heads * (nope + value), rank]
        yield f"{layer}.self_attn.o_proj", [hidden, heads * value]
        if index < config["first_k_dense_replace"]:
            yield from mlp(f"{layer}.mlp", config["intermediate_size"])
            continue
        yield f"{layer}.mlp.gate", [config["n_routed_experts"], hidden]
        yield from mlp(f"{layer}.mlp.shared_experts", config["n_shared_experts"] * config["moe_intermediate_size"])
        for expert in range(config["n_routed_experts"]):
            yield from mlp(f"{layer}.mlp.experts.{expert}", config["moe_intermediate_size"])


def size(tensor: Tensor) -> int:
    return 2 * math.prod(tensor[1])


def write_shard(path: Path, shard: list[Tensor], seed: str) -> None:
    """Matrices are slices of one pool of bf16 values from 1/128 to 1/32, of either sign. Norms are ones."""
    dice = random.Random(seed)
    values = bytearray(dice.randbytes(POOL_BYTES))
    values[1::2] = values[1::2].translate(bytes(byte & 0x80 | 0x3C for byte in range(256)))
    header, end = {}, 0
    for name, shape in shard:
        start, end = end, end + size((name, shape))
        header[f"{name}.weight"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shard:
            left = size((name, shape))
            if len(shape) == 1:
                left -= file.write(b"\x80\x3f" * shape[0])
            while left:
                start = 2 * dice.randrange(POOL_BYTES // 4)
                left -= file.write(memoryview(values)[start : start + left])


def write_checkpoints(folder: Path, layers: int | None, versions: int) -> list[Path]:
    """Gives a folder with no weights, and then each version's. Versions share every file but the last."""
    config = json.loads(CONFIG.read_text())
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    shards: list[list[Tensor]] = [[]]
    room = SHARD_BYTES
    for tensor in tensors(config):
        if size(tensor) > room:
            shards.append([])
            room = SHARD_BYTES
        shards[-1].append(tensor)
        room -= size(tensor)
    files = {f"model-{index}.safetensors": shard for index, shard in enumerate(shards)}
    index = {"weight_map": {f"{name}.weight": file for file, shard in files.items() for name, _ in shard}}
    folders = [folder / name for name in ["bare", *map(str, range(versions))]]
    for each in folders:
        each.mkdir()
        (each / "config.json").write_text(json.dumps(config))
    with ThreadPoolExecutor(len(files) + versions) as pool:
        jobs = []
        for each in folders[1:]:
            (each / "model.safetensors.index.json").write_text(json.dumps(index))
            for file, shard in files.items():
                if each == folders[1] or shard is shards[-1]:
                    jobs.append(pool.submit(write_shard, each / file, shard, f"{each.name} {file}"))
                else:
                    (each / file).symlink_to(folders[1] / file)
        for job in jobs:
            job.result()
    return folders


def environment(home: Path) -> dict[str, str]:
    """A process with a new `home` finds no compiled kernel and no remembered hash."""
    folders = {"XDG_CACHE_HOME": "cache", "XDG_CONFIG_HOME": "config", "CUDA_CACHE_PATH": "cuda"}
    return os.environ | {name: str(home / folder) for name, folder in folders.items()}


class Process:
    """A running `baton`, whose log goes to ours. Leaving its `with` ends it."""

    def __init__(self, baton: Path, home: Path, *words: object) -> None:
        self.started = time.monotonic()
        command = [str(word) for word in (baton, *words, "--port", 0)]
        self.child = subprocess.Popen(command, env=environment(home), stdout=subprocess.PIPE, text=True)

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def printed(self, marker: str) -> str:
        """Waits for a line with `marker`, and gives the word that follows it."""
        limit = threading.Timer(TIMEOUT_S, self.child.kill)
        limit.start()
        try:
            for line in self.child.stdout or ():
                if marker in line:
                    return str(line.split(marker)[1].split()[0].rstrip("."))
        finally:
            limit.cancel()
        raise SystemExit(f"baton ended before it printed {marker!r}")

    def seconds(self) -> float:
        return time.monotonic() - self.started

    def stop(self) -> None:
        self.child.terminate()
        try:
            self.child.wait(30)
        except subprocess.TimeoutExpired:
            self.child.kill()


def call(address: str, path: str, body: Json | None = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(f"http://{address}{path}", data, {"Content-Type": "application/json"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=TIMEOUT_S) as reply:
        return json.load(reply)
