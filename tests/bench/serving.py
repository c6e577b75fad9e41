"""`terrace serve` for the length of a benchmark."""

import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Endpoint:
    url: str

    def status(self) -> Any:
        with urllib.request.urlopen(f"{self.url}/status", timeout=60) as response:
            return json.load(response)


@dataclass
class Server(Endpoint):
    pid: int
    log: Path
    ready_seconds: float


@contextmanager
def serve(terrace: str, model: str, flags: list[str]) -> Iterator[Server]:
    """A server that is ready, on free ports and with no expert profile."""
    command = [terrace, "serve", "--model", model, "--listen", "0", "--grpc-listen", "0", "--expert-profile", "off"]
    began = time.perf_counter()
    with tempfile.NamedTemporaryFile() as file, subprocess.Popen(command + flags, stderr=file) as process:
        log = Path(file.name)
        try:
            while not (ready := re.search(r"serving .* at (http://\S+)\n", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.02)
            yield Server(ready[1], process.pid, log, time.perf_counter() - began)
        finally:
            process.terminate()
