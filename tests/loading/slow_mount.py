#!/usr/bin/env python3
"""Times a start on the CPU from a mount that delays each read, for each binary given. It needs root and /dev/fuse.

    tests/loading/slow_mount.py target/release/baton OTHER/baton

The mount is a FUSE file system in a namespace of this script's own. Each start gets a new one, with nothing cached.
"""

import argparse
import ctypes
import errno
import mmap
import os
import struct
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rig import Process, call, write_checkpoints

LIBC = ctypes.CDLL(None, use_errno=True)
CLONE_NEWNS, MS_RDONLY, MS_REC, MS_PRIVATE, MNT_DETACH = 0x20000, 1, 0x4000, 0x40000, 2
LOOKUP, FORGET, GETATTR, OPEN, READ, RELEASE, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 18, 26, 36, 42
ASYNC_READ, MAX_PAGES, KEEP_CACHE = 1, 1 << 22, 2
# Requests that the mount serves at once.
THREADS = 64


def checked(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def mapped(path: Path) -> memoryview:
    with path.open("rb") as file:
        return memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ))


class Server:
    """Shows one flat folder, read-only. Node 1 is the folder, and its files follow."""

    def __init__(self, folder: Path, delay_s: float, read_kib: int) -> None:
        self.paths, self.delay_s, self.read_pages = [folder, *sorted(folder.iterdir())], delay_s, read_kib // 4
        self.contents = {node: mapped(path) for node, path in enumerate(self.paths, 1) if path != folder}
        self.device = os.open("/dev/fuse", os.O_RDWR)

    def attributes(self, node: int) -> bytes:
        it = self.paths[node - 1].stat()
        return struct.pack("6Q10I", node, it.st_size, it.st_blocks, 1, 1, 1, 0, 0, 0, it.st_mode, 1, 0, 0, 0, 4096, 0)

    def reply(self, operation: int, node: int, body: bytes) -> bytes | memoryview | int:
        """The answer, or an error's number."""
        if operation == READ:
            _, offset, length = struct.unpack_from("QQI", body)
            time.sleep(self.delay_s)
            return self.contents[node][offset : offset + length]
        if operation == INIT:
            (readahead,) = struct.unpack_from("I", body, 8)
            flags = ASYNC_READ | MAX_PAGES
            return struct.pack("4I2H2IH34x", 7, 31, readahead, flags, THREADS, THREADS, 4096, 1, self.read_pages)
        if operation == LOOKUP:
            path = self.paths[0] / body.rstrip(b"\0").decode()
            if path not in self.paths:
                return errno.ENOENT
            found = self.paths.index(path) + 1
            return struct.pack("4Q2I", found, 0, 3600, 3600, 0, 0) + self.attributes(found)
        if operation == GETATTR:
            return struct.pack("Q2I", 3600, 0, 0) + self.attributes(node)
        if operation == OPEN:
            return struct.pack("Q2I", 0, KEEP_CACHE, 0)
        return b"" if operation == RELEASE else errno.ENOSYS

    def serve(self) -> None:
        # Reading fails once the mount is gone.
        with suppress(OSError):
            while request := os.read(self.device, 16384):
                _, operation, unique, node = struct.unpack_from("2I2Q", request)
                if operation not in (FORGET, BATCH_FORGET, INTERRUPT):
                    reply = self.reply(operation, node, request[40:])
                    error, body = (reply, b"") if isinstance(reply, int) else (0, reply)
                    os.writev(self.device, [struct.pack("IiQ", 16 + len(body), -error, unique), body])


@contextmanager
def mounted(server: Server, at: Path) -> Iterator[None]:
    options = f"fd={server.device},rootmode=40000,user_id=0,group_id=0"
    checked(LIBC.mount(b"slow", bytes(at), b"fuse", MS_RDONLY, options.encode()))
    for _ in range(THREADS):
        threading.Thread(target=server.serve, daemon=True).start()
    try:
        yield
    finally:
        checked(LIBC.umount2(bytes(at), MNT_DETACH))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("batons", type=Path, nargs="+")
    parser.add_argument("--delay-ms", type=float, default=2)
    parser.add_argument("--read-kib", type=int, default=128, help="the largest read; the kernel's default is 128")
    parser.add_argument("--layers", type=int, default=2, help="of DeepSeek-V2-Lite's shape; two make 2.2 GB")
    args = parser.parse_args()
    checked(LIBC.unshare(CLONE_NEWNS))
    checked(LIBC.mount(None, b"/", None, MS_REC | MS_PRIVATE, None))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        at, model = write_checkpoints(folder, args.layers, versions=1)
        flags = ["--model", at, "--prefill", 0, "--device", "cpu", "--log-level", "warn"]
        request = {"prompt": list(range(100, 150)), "max_tokens": 1}
        for index, baton in enumerate(args.batons):
            for kind in ("first start", "start with the hash remembered"):
                with (
                    mounted(Server(model, args.delay_ms / 1000, args.read_kib), at),
                    Process(baton, folder / f"home{index}", "up", *flags) as up,
                ):
                    address, ready = up.printed("is serving at http://"), up.seconds()
                    call(address, "/v1/completions", request)
                    print(f"{baton}, {kind}: ready after {ready:.2f} s, first answer after {up.seconds():.2f} s")


if __name__ == "__main__":
    main()
