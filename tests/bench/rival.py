"""llama-server for the length of a benchmark."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from serving import Server

FLAGS = "-c 8192 -np 1 -fa on -b 2048 -ub 2048 --fit off --load-mode none"


def is_ready(url: str) -> bool:
    with suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=60):
        return True
    return False


@contextmanager
def serve_rival(llama_server: str, model: str, flags: str, sees_card: bool = True) -> Iterator[Server]:
    """A server that is ready, on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [llama_server, "-m", model, "--port", str(port), *FLAGS.split(), *flags.split()]
    environment = os.environ | ({} if sees_card else {"CUDA_VISIBLE_DEVICES": ""})
    began = time.perf_counter()
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command, env=environment, stderr=file) as process:
        url, log = f"http://127.0.0.1:{port}", Path(file.name)
        try:
            while not is_ready(url):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.02)
            yield Server(url, process.pid, log, time.perf_counter() - began)
        finally:
            process.kill()
