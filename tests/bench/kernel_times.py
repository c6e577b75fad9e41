#!/usr/bin/env python3
"""Say where the card's time goes, from the record of kernel_times.c: for each kind of pass, each kernel's share.

Kernels may overlap, so each is charged the time from the end of the one before to its own end. That includes any wait
for the host or for a copy, which is also shown alone, as `idle`.
"""

import argparse
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, order=True)
class Kernel:
    start: int
    end: int
    name: str
    grid: tuple[int, ...]


def passes(record: Path) -> Iterator[list[Kernel]]:
    lines = (line.split() for line in record.read_text().splitlines()[:-1])
    kernels = (Kernel(int(start), int(end), name, tuple(map(int, grid))) for start, end, name, *grid in lines)
    current: list[Kernel] = []
    for kernel in sorted(kernel for kernel in kernels if kernel.name != "copy"):
        if kernel.name == "begin_window":
            current = []
        current.append(kernel)
        if kernel.name == "end_window":
            yield current


def kind_of(kernels: list[Kernel]) -> tuple[int, int]:
    """A pass's tokens, and its exchanges, by which a draft layer's pass differs."""
    tokens = max((kernel.grid[1] for kernel in kernels if kernel.name == "store_heads"), default=0)
    return tokens, sum(kernel.name == "dispatch" for kernel in kernels)


def report(alike: list[list[Kernel]], least_percent: float) -> None:
    charged: Counter[str] = Counter()
    idle: Counter[str] = Counter()
    launches: Counter[str] = Counter()
    for kernels in alike:
        ended = kernels[0].start
        for kernel in kernels:
            # The width of a product's grid tells its matrices apart.
            name = f"{kernel.name} {kernel.grid[0]}" if "_gem" in kernel.name else kernel.name
            charged[name] += max(0, kernel.end - ended)
            idle[name] += max(0, kernel.start - ended)
            launches[name] += 1
            ended = max(ended, kernel.end)
    (tokens, exchanges), total, micros = kind_of(alike[0]), charged.total(), 1e3 * len(alike)
    print(f"\n{len(alike)} passes of {tokens} tokens and {exchanges} exchanges:", end=" ")
    print(f"{total / micros:.0f} µs each, {idle.total() / micros:.0f} idle")
    print(f"{'kernel':28} launches  µs each     idle  share")
    for name, ns in charged.most_common():
        if 100 * ns >= least_percent * total:
            each = [time / 1e3 / launches[name] for time in (ns, idle[name])]
            print(f"{name:28} {launches[name] / len(alike):8.0f} {each[0]:8.1f} {each[1]:8.1f} {ns / total:6.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("record", type=Path)
    parser.add_argument("--least-percent", type=float, default=1.0, help="of a pass's time, for a kernel to be shown")
    arguments = parser.parse_args()
    by_kind = defaultdict(list)
    for kernels in passes(arguments.record):
        by_kind[kind_of(kernels)].append(kernels)
    for _, alike in sorted(by_kind.items()):
        # The first of each kind is slow for reasons that do not last.
        report(alike[1:] or alike, arguments.least_percent)


if __name__ == "__main__":
    main()
