"""Measures the VRAM, RAM and idle CPU time of a running server."""

import ctypes
import os
import re
import subprocess
import threading
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

BUSY_PERCENT = 20
WATCH_SECONDS, RELEASE_SECONDS, SLACK_MIB = 0.1, 10, 64


def family(pid: int) -> list[int]:
    """A process and its children."""
    children = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, text=True).stdout
    return [pid, *map(int, children.split())]


class Vram(NamedTuple):
    total_mib: int
    used_mib: int


@cache
def first_card() -> tuple[ctypes.CDLL, ctypes.c_void_p] | None:
    """NVIDIA's management library, and its handle of the card."""
    try:
        nvml, card = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    except OSError:
        return None
    return None if nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(card)) else (nvml, card)


def vram() -> Vram:
    """The first card's memory and what all processes use of it, as nvidia-smi counts them. Zero without a card."""
    if not (found := first_card()):
        return Vram(0, 0)
    # An nvmlMemory_v2_t: its size and version, then the total, reserved, free and used bytes.
    (nvml, card), memory = found, (ctypes.c_uint64 * 5)(40 | 2 << 24)
    if status := nvml.nvmlDeviceGetMemoryInfo_v2(card, memory):
        raise OSError(f"NVML gives error {status} for the card's memory")
    return Vram(memory[1] >> 20, memory[4] >> 20)


class VramWatch:
    """Finds the most VRAM in use during a `with` block, after which it waits for that memory to be free again."""

    def __enter__(self) -> Self:
        self.peak_mib = self.before_mib = vram().used_mib
        self.ended, self.thread = threading.Event(), threading.Thread(target=self.watch)
        self.thread.start()
        return self

    def watch(self) -> None:
        while not self.ended.wait(WATCH_SECONDS):
            self.peak_mib = max(self.peak_mib, vram().used_mib)

    def __exit__(self, *_: object) -> None:
        self.ended.set()
        self.thread.join()
        deadline = time.monotonic() + RELEASE_SECONDS
        while vram().used_mib > self.before_mib + SLACK_MIB and time.monotonic() < deadline:
            time.sleep(WATCH_SECONDS)


def ram_mib(pid: int) -> int:
    """The RAM (PSS) of a process and its children. A page that they share counts once."""
    rollups = "".join(Path(f"/proc/{member}/smaps_rollup").read_text() for member in family(pid))
    return sum(int(kib) for kib in re.findall(r"^Pss:\s+(\d+) kB", rollups, re.MULTILINE)) // 1024


def idle_percent(pid: int, seconds: float) -> float:
    """The CPU use of a process and its children over the next `seconds`, as a percentage of one core."""

    def running_seconds() -> float:
        # This is how Linux encodes the id of a process's CPU-time clock.
        return sum(time.clock_gettime(~member << 3 | 2) for member in family(pid))

    before = running_seconds()
    time.sleep(seconds)
    return 100 * (running_seconds() - before) / seconds


def wait_until_idle(pid: int, most_seconds: float) -> float:
    """A service that is ready may still pin its store, or take the model file's checksums. Returns the wait."""
    began = time.monotonic()
    while time.monotonic() - began < most_seconds and idle_percent(pid, 0.2) > BUSY_PERCENT:
        pass
    return time.monotonic() - began


def cores() -> int:
    return len(os.sched_getaffinity(0))
