#!/usr/bin/env python3
"""Compare the adaptive tier's modes on the yardstick model, with a round every window.

Starts a server for each mode and prints its decode speed, hits, swaps, wait for copies and RAM. It fails if `overlap`
is not 5% ahead of `blocking`, if --adapt-wait waits more than 0.2 ms a window, or if --resident-ram saves less than
90% of what the card holds.
"""

import argparse
import json
import re
import statistics
import sys
from dataclasses import dataclass
from pathlib import Path

from serving import Server, serve
from time_server import RUNS, TOKENS_BETWEEN_RUNS, time_run

MODES = ["--adapt overlap", "--adapt blocking", "--adapt-wait", "--resident-ram"]


@dataclass
class Figures:
    tokens_per_s: float
    hit_percent: float
    swaps_a_window: float
    copy_wait_ms: float
    ram_bytes: int
    card_bytes: float


def shared_bytes(pid: int) -> list[int]:
    """The sizes of a process's memory files, whose pages are all reserved."""
    files = [path.stat() for path in Path(f"/proc/{pid}/fd").iterdir() if "memfd:" in str(path.readlink())]
    return list({file.st_ino: file.st_size for file in files}.values())


def private_bytes(pid: int) -> int:
    smaps = Path(f"/proc/{pid}/smaps").read_text()
    return sum(int(kib) for kib in re.findall(r"^Anonymous:\s+(\d+) kB", smaps, re.MULTILINE)) * 1024


def measure(server: Server, chain: list[int], prompt_tokens: int, new_tokens: int) -> Figures:
    starts = [chain[run * TOKENS_BETWEEN_RUNS :] for run in range(RUNS)]
    time_run(server.url, starts[0], prompt_tokens, new_tokens)
    before = server.status()
    speeds = [time_run(server.url, start, prompt_tokens, new_tokens)[1] for start in starts[1:]]
    after = server.status()

    def grew(group: str, name: str) -> int:
        return int(after[group][name] - before[group][name])

    workers = {worker["name"]: worker for worker in after["workers"]}
    processes = [server.pid, *(worker["pid"] for worker in workers.values())]
    windows, hits = grew("timing", "windows"), grew("experts", "hits")
    return Figures(
        tokens_per_s=statistics.median(speeds),
        hit_percent=100 * hits / (hits + grew("experts", "misses")),
        swaps_a_window=grew("experts", "swaps") / windows,
        copy_wait_ms=grew("timing", "copy_wait_ns") / windows / 1e6,
        ram_bytes=sum(shared_bytes(server.pid)) + sum(map(private_bytes, processes)),
        card_bytes=max(shared_bytes(server.pid)) / workers["cpu"]["slots"] * workers["primary"]["slots"],
    )


def judge(overlap: Figures, blocking: Figures, waiting: Figures, resident: Figures) -> bool:
    lead = 100 * (overlap.tokens_per_s / blocking.tokens_per_s - 1)
    saved = 100 * (overlap.ram_bytes - resident.ram_bytes) / overlap.card_bytes
    bars = [
        (f"overlap is {lead:.1f}% ahead of blocking (at least 5%)", lead >= 5),
        (f"--adapt-wait waits {waiting.copy_wait_ms:.3f} ms a window (at most 0.2)", waiting.copy_wait_ms <= 0.2),
        (f"--resident-ram saves {saved:.1f}% of what the card holds (at least 90%)", saved >= 90),
    ]
    for text, holds in bars:
        print(f"{'ok  ' if holds else 'FAIL'} {text}")
    return all(holds for _, holds in bars)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("terrace", help="the binary")
    parser.add_argument("model", help="the file that make_model.py wrote")
    parser.add_argument("--flags", default="--device 0 --expert-cache 25%", help="for every server")
    parser.add_argument("--also", action="append", default=[], metavar="FLAGS", help="time these settings too")
    parser.add_argument("--prompt-tokens", type=int, default=16, help="short, so that the counts are those of decode")
    parser.add_argument("--new-tokens", type=int, default=512)
    arguments = parser.parse_args()
    chain = json.loads(Path(f"{arguments.model}.chain").read_text())
    common = [*arguments.flags.split(), "--adapt-every", "1"]

    print(f"{'':44}   tok/s   hits  swaps  wait, ms  RAM, MiB")
    results = []
    for flags in MODES + arguments.also:
        with serve(arguments.terrace, arguments.model, common + flags.split()) as server:
            figures = measure(server, chain, arguments.prompt_tokens, arguments.new_tokens)
        results.append(figures)
        print(
            f"{flags:44}{figures.tokens_per_s:8.1f}{figures.hit_percent:6.1f}%{figures.swaps_a_window:7.1f}"
            f"{figures.copy_wait_ms:10.3f}{figures.ram_bytes >> 20:10}",
            flush=True,
        )
    sys.exit(not judge(*results[: len(MODES)]))


if __name__ == "__main__":
    main()
