"""The table at the end of side_by_side.py: each figure of Terrace beside llama.cpp's, and beside its bar."""

import statistics
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from configurations import CONFIGURATIONS, RIVAL, Bar

COLUMNS = ["configuration", "setup", "figure", "Terrace", "against", "its figure", "ratio", "bar", ""]
# Beside those with a bar, the table has the figures that start so.
SHOWN = ("prefill", "decode", "turn_", "peak_vram_mib")


def is_cost(figure: str) -> bool:
    return figure.endswith("_ms")


def short(number: float | None) -> str:
    if number is None:
        return ""
    return f"{number:,.0f}" if number >= 1000 or number == 0 else f"{number:.1f}" if number >= 10 else f"{number:.3f}"


class Standings:
    def __init__(self, lines: list[dict[str, Any]]) -> None:
        # By configuration, setup and build, and then by figure.
        self.runs: dict[tuple[str, str, str], dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for line in lines:
            for figure, value in line["figures"].items():
                self.runs[line["configuration"], line["setup"], line["build"]][figure].append(value)
        self.failures = [line for line in lines if "failure" in line["figures"]]

    def median(self, server: tuple[str, str, str], figure: str) -> float | None:
        values = self.runs.get(server, {}).get(figure)
        return statistics.median(values) if values else None

    def best_rival(self, configuration: str, setup: str, figure: str) -> tuple[str, float | None]:
        """A setup is held against the rival that is named after it, or else against the best one."""
        rivals = [server for server in self.runs if server[0] == configuration and server[1].startswith(RIVAL)]
        if setup.endswith("%"):
            rivals = [server for server in rivals if server[1] == f"{RIVAL}-{setup}"]
        known = [(value, server) for server in rivals if (value := self.median(server, figure)) is not None]
        if not known:
            return RIVAL, None
        value, server = min(known) if is_cost(figure) else max(known)
        return f"{server[1]} {server[2]}, {short(self.median(server, 'peak_vram_mib'))} MiB", value

    def row(self, server: tuple[str, str, str], figure: str, bar: Bar | None) -> list[str]:
        (configuration, setup, build), ours = server, self.median(server, figure)
        against, theirs = "", None
        if bar and bar.against not in (RIVAL, ""):
            against = f"{bar.against} {bar.over or figure}"
            theirs = self.median((configuration, bar.against, build), bar.over or figure)
        elif figure != "peak_vram_mib" and (not bar or bar.against):
            against, theirs = self.best_rival(configuration, setup, figure)
        ratio = (theirs / ours if is_cost(figure) else ours / theirs) if ours and theirs else None
        verdict = ""
        if bar:
            judged = ratio if bar.against else ours
            holds = judged is not None and (judged < bar.bound if bar.is_upper else judged >= bar.bound)
            verdict = "not measured" if judged is None else "ok" if holds else "SHORT"
        cells = [short(ours), against if theirs else "", short(theirs), short(ratio), f"{bar.bound:g}" if bar else ""]
        return [configuration, f"{setup} {build}", figure, *cells, verdict]

    def rows(self) -> Iterator[list[str]]:
        for server, figures in self.runs.items():
            if server[1].startswith(RIVAL):
                continue
            bars = {bar.figure: bar for bar in CONFIGURATIONS[server[0]].bars if bar.setup == server[1]}
            shown = dict.fromkeys([*(figure for figure in figures if figure.startswith(SHOWN)), *bars])
            yield from (self.row(server, figure, bars.get(figure)) for figure in shown)

    def faults(self) -> list[str]:
        digests = defaultdict(set)
        for (configuration, _, build), figures in self.runs.items():
            digests[configuration, build].update(figures.get("bits", []))
        return [
            *(f"{line['configuration']} {line['setup']} {line['build']} failed" for line in self.failures),
            *(f"{' '.join(key)}: the setups' logprobs differ" for key, found in digests.items() if len(found) > 1),
        ]

    def table(self) -> str:
        rows = [COLUMNS, *self.rows()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
