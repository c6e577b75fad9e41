"""Runs llama-server for the length of a benchmark."""

import socket
import urllib.request
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from signal import Signals

from serving import Server, running

# `--load-mode none` pins the experts in RAM. Without `--cache-ram 0`, a request waits while the last one's KV is saved.
FLAGS = "-ngl 99 -c 8192 -np 1 -fa on -b 2048 -ub 2048 --fit off --load-mode none --cache-ram 0 --no-warmup"


def is_ready(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=60):
        return True
    return False


def serve_rival(
    llama_server: str, model: str, flags: list[str], launcher: Sequence[str], patience: float
) -> AbstractContextManager[Server]:
    """Starts llama-server on a free port, and waits until it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*launcher, llama_server, "-m", model, "--port", str(port), *flags]
    url = f"http://127.0.0.1:{port}"
    return running(command, lambda _: url if is_ready(url) else None, Signals.SIGKILL, patience)
