"""Runs a server, such as `terrace serve`, for the length of a benchmark."""

import json
import math
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from signal import Signals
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
def running(
    command: list[str], url_when_ready: Callable[[Path], str | None], stop: Signals, patience: float
) -> Iterator[Server]:
    """Starts a server, and yields it once `url_when_ready`, which is given the log's path, returns its URL.

    It exits with the log if the server ends, or is not ready within `patience` seconds.
    """
    began = time.perf_counter()
    with (
        tempfile.NamedTemporaryFile() as file,
        subprocess.Popen(command, stdout=file, stderr=file) as process,
    ):
        log = Path(file.name)
        try:
            while not (url := url_when_ready(log)):
                if process.poll() is not None or time.perf_counter() - began > patience:
                    state = "is not ready in time" if process.returncode is None else f"ended with {process.returncode}"
                    process.kill()
                    sys.exit(f"{log.read_text(errors='replace')}the server {state}")
                time.sleep(0.02)
            yield Server(url, process.pid, log, time.perf_counter() - began)
        finally:
            process.send_signal(stop)


def serve(
    terrace: str, model: str, flags: list[str], launcher: Sequence[str] = (), patience: float = math.inf
) -> AbstractContextManager[Server]:
    """Starts Terrace on free ports and with no expert profile, and waits until it is ready."""

    def url_when_ready(log: Path) -> str | None:
        ready = re.search(r"serving .* at (http://\S+)\n", log.read_text())
        return ready[1] if ready else None

    command = [terrace, "serve", "--model", model, "--listen", "0", "--grpc-listen", "0", "--expert-profile", "off"]
    return running([*launcher, *command, *flags], url_when_ready, Signals.SIGTERM, patience)
