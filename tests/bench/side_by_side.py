#!/usr/bin/env python3
"""Time Terrace and llama.cpp in one run, with the same file and client, and hold the ratios against their bars.

A configuration is a model on a rig. Each of its setups is one start of a server, which serves all its measurements.
Figures are printed as they come, and a table at the end. A server that fails is reported, and the next one starts.
The exit status is 1 if one failed, or if the setups of a configuration differ in their logprobs.
"""

import argparse
import json
import os
import re
import shlex
import signal
import string
import sys
import threading
import time
import urllib.error
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configurations import CONFIGURATIONS, Configuration, Setup
from footprint import VramWatch, ram_mib, wait_until_idle
from measurements import MEASUREMENTS, MOST_RUNS, ONCE, TERRACE_ONLY, Figures, Trial, warm_up
from rival import FLAGS as RIVAL_FLAGS
from rival import serve_rival
from serving import Server, serve
from standings import Standings, short

LOG_LINES = 25
# The first count is of an automatic cache, which lends to the KV cache, and the second of one with a fixed size.
EXPERTS_ON_CARD = (r"holds (\d+) experts in a conversation", r"cache for (\d+) of")


@dataclass
class Build:
    """An engine's binary, with variables and flags of its own: `[NAME=VALUE ...] BINARY [FLAG ...]`."""

    letter: str
    variables: list[str]
    binary: str
    flags: str

    @classmethod
    def parse_all(cls, texts: list[str]) -> list["Build"]:
        builds = []
        for letter, text in zip(string.ascii_uppercase, texts, strict=False):
            words = shlex.split(text)
            at = next((at for at, word in enumerate(words) if not re.match(r"\w+=", word)), None)
            if at is None:
                sys.exit(f"{text!r} names no binary")
            builds.append(cls(letter, words[:at], words[at], shlex.join(words[at + 1 :])))
        return builds


def merge_flags(*layers: str) -> list[str]:
    """The flags of all layers. Of a flag that several have, the last one's value counts."""
    flags: dict[str, list[str]] = {}
    for words in map(shlex.split, layers):
        for word in words:
            if re.match(r"--?[a-z]", word):
                current = flags[word.partition("=")[0]] = []
            current.append(word)
    return [word for words in flags.values() for word in words]


class Session:
    """Runs servers one after another until the time is up, and keeps their figures."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, self.began = arguments, time.monotonic()
        earlier = [line for path in arguments.earlier for line in path.read_text().splitlines()]
        self.lines: list[dict[str, Any]] = list(map(json.loads, earlier))

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def patience(self) -> float:
        """The seconds that the next step may take."""
        return float(min(self.arguments.step_limit, self.arguments.limit - self.elapsed()))

    def report(self, server: dict[str, str], figures: Figures) -> None:
        self.lines.append(line := server | {"figures": figures})
        with self.arguments.out.open("a") as out:
            print(json.dumps(line), file=out)
        shown = (f"{name} {short(value) if isinstance(value, float) else value}" for name, value in figures.items())
        print(f"[{self.elapsed():4.0f} s] {' '.join(server.values())}: {', '.join(shown)}", flush=True)

    @contextmanager
    def step(self, server: Server) -> Iterator[None]:
        """Kills the server if the `with` block takes too long, which ends every request to it."""

        def kill() -> None:
            print("out of time: the server is killed", flush=True)
            os.kill(server.pid, signal.SIGKILL)

        timer = threading.Timer(self.patience(), kill)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def start(
        self, configuration: Configuration, setup: Setup, build: Build, model: str
    ) -> AbstractContextManager[Server]:
        rig, own = configuration.rig, setup.flags.format(model=shlex.quote(model))
        launcher = [*rig.launcher(not setup.is_rival), "env", *build.variables]
        if setup.is_rival:
            flags = merge_flags(RIVAL_FLAGS, f"-t {max(1, rig.cores - 1)}", own, build.flags)
        else:
            flags = merge_flags("--device 0", rig.terrace_flags, configuration.flags, own, build.flags)
        print(f"$ {build.binary} {shlex.join(flags)}", flush=True)
        return (serve_rival if setup.is_rival else serve)(build.binary, model, flags, launcher, self.patience())

    def measurements(self, setup: Setup) -> list[str]:
        names = setup.measurements.split()
        names += [name for name in self.arguments.also if name not in names]
        wanted = set(self.arguments.only or MEASUREMENTS) - set(self.arguments.skip)
        return [name for name in names if name in wanted and not (setup.is_rival and name in TERRACE_ONLY)]

    def measure(self, server: Server, setup: Setup, chain: list[int]) -> Iterator[Figures]:
        figures: Figures = {"ready_s": server.ready_seconds}
        if plan := re.search(r"memory plan: primary .*", server.log.read_text()):
            counts = (re.search(pattern, plan[0]) for pattern in EXPERTS_ON_CARD)
            figures |= {"experts": next(int(count[1]) for count in counts if count), "plan": plan[0]}
        yield figures
        with self.step(server):
            warm_up(server, chain)
        if not setup.is_rival:
            yield {"settled_s": wait_until_idle(server.pid, min(self.arguments.settle, self.patience()))}
        for name in self.measurements(setup):
            for run in range(1 if name in ONCE else self.arguments.runs):
                if self.patience() <= 0:
                    return
                with self.step(server):
                    figures = MEASUREMENTS[name](Trial(server, not setup.is_rival, chain, run))
                yield figures
        if self.arguments.ram:
            yield {"ram_mib": ram_mib(server.pid)}

    def run(self, name: str, setup: Setup, build: Build) -> None:
        configuration, log = CONFIGURATIONS[name], ""
        key = {"configuration": name, "setup": setup.name, "build": build.letter}
        model = self.arguments.models / f"{configuration.model}.gguf"
        chain_file = Path(f"{model}.chain")
        with VramWatch() as watch:
            try:
                chain = json.loads(chain_file.read_text()) if chain_file.exists() else []
                with self.start(configuration, setup, build, str(model)) as server:
                    try:
                        for figures in self.measure(server, setup, chain):
                            self.report(key, figures)
                    finally:
                        log = server.log.read_text(errors="replace")
            # The helpers exit where a script of their own would end.
            except (Exception, SystemExit) as error:
                body = error.read().decode() if isinstance(error, urllib.error.HTTPError) else ""
                self.report(key, {"failure": tail(f"{type(error).__name__}: {error} {body}")})
                print(tail(log), flush=True)
        self.report(key, {"peak_vram_mib": watch.peak_mib})


def tail(text: str) -> str:
    return "\n".join(line[:400] for line in text.splitlines()[-LOG_LINES:])


def chosen_setups(text: str) -> tuple[str, list[Setup]]:
    name, _, wanted = text.partition(":")
    if name not in CONFIGURATIONS:
        raise argparse.ArgumentTypeError(f"there is no configuration {name}")
    setups = {setup.name: setup for setup in CONFIGURATIONS[name].setups}
    if unknown := set(filter(None, wanted.split(","))) - set(setups):
        raise argparse.ArgumentTypeError(f"{name} has the setups {', '.join(setups)}, and no {unknown.pop()}")
    return name, [setups[setup] for setup in (wanted.split(",") if wanted else setups)]


def catalogue() -> str:
    lines = ["configurations, with each setup's measurements:"]
    for name, configuration in CONFIGURATIONS.items():
        lines.append(f"  {name}, on {configuration.model}.gguf")
        lines += [f"    {setup.name:18}{setup.measurements}" for setup in configuration.setups]
    lines += ["", "measurements:", *(f"  {name:10}{measure.__doc__}" for name, measure in MEASUREMENTS.items())]
    return "\n".join(lines)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=catalogue(), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("chosen", nargs="*", type=chosen_setups, metavar="CONFIGURATION[:SETUP,...]")
    for flag, engine in (("--terrace", "Terrace"), ("--rival", "llama-server")):
        text = f"'[NAME=VALUE ...] BINARY [FLAG ...]' for {engine}; given several times, they are A, B and so on"
        add(flag, action="append", default=[], metavar="BUILD", help=text)
    add("--models", type=Path, default=Path(), help="the folder of the models")
    for flag, text in (("--only", "these alone"), ("--skip", "not these"), ("--also", "these too, in every setup")):
        add(flag, nargs="+", default=[], choices=MEASUREMENTS, metavar="MEASUREMENT", help=text)
    add("--runs", type=int, default=2, choices=range(1, MOST_RUNS + 1), help=f"but one of {', '.join(sorted(ONCE))}")
    add("--ram", action="store_true", help="also measure each server's RAM, which takes a while")
    add("--settle", type=float, default=15, help="the most seconds that Terrace gets to come to rest after a start")
    add("--limit", type=float, default=86400, help="the seconds after which only the table is printed")
    add("--step-limit", type=float, default=400, help="the seconds that a start or a measurement may take")
    add("--out", type=Path, default=Path("figures.jsonl"), help="the figures are added to it, as lines of JSON")
    add("--earlier", type=Path, action="append", default=[], metavar="FILE", help="count such lines in the table too")
    arguments = parser.parse_args()
    if not (arguments.earlier or (arguments.chosen and (arguments.terrace or arguments.rival))):
        parser.error("name a configuration, and --terrace or --rival")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    session, builds = Session(arguments), [Build.parse_all(texts) for texts in (arguments.terrace, arguments.rival)]
    for name, setups in arguments.chosen:
        for setup in filter(session.measurements, setups):
            for build in builds[setup.is_rival]:
                if session.patience() > 0:
                    session.run(name, setup, build)
                else:
                    print(f"out of time: {name} {setup.name} {build.letter} is left out")
    standings = Standings(session.lines)
    print(f"\n{standings.table()}", flush=True)
    sys.exit("\n".join(standings.faults()) or 0)


if __name__ == "__main__":
    main()
