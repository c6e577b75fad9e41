#!/usr/bin/env python3
"""Check how a service shares the first card: whether it takes the VRAM that `terrace plan` says, and whether it gives
the card back when idle. Then it times the first token of the conversation's next turn.

Nothing else may be using the card. It fails if the plan is off by more than 3%, or the card is not given back.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from footprint import VramWatch, vram
from restart_gap import seconds_until, workers
from serving import serve
from time_server import walk

IDLE_SECONDS, PROMPT_TOKENS, TURN_TOKENS, ANSWER_TOKENS = 2, 2048, 64, 16
MOST_ERROR = 0.03


def planned_mib(terrace: str, model: str, flags: list[str]) -> int:
    """With what CUDA itself takes."""
    [card] = json.loads(subprocess.check_output([terrace, "plan", "--json", "--model", model, *flags]))["cards"]
    return int(card["planned_bytes"] + card["total_bytes"] - card["free_bytes"]) >> 20


def processes_on_card() -> list[str]:
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    return subprocess.check_output(query, text=True).split()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to Terrace.", allow_abbrev=False)
    parser.add_argument("terrace", help="the binary")
    parser.add_argument("model", help="a full-size file with made-up weights, beside its chain")
    parser.add_argument("--runs", type=int, default=3)
    arguments, flags = parser.parse_known_args()
    chain = json.loads(Path(f"{arguments.model}.chain").read_text())
    planned = planned_mib(arguments.terrace, arguments.model, flags)
    flags += ["--idle-unload", str(IDLE_SECONDS)]

    with VramWatch() as watch, serve(arguments.terrace, arguments.model, flags) as server:
        walk(server.url, chain[:PROMPT_TOKENS], ANSWER_TOKENS)
        error = planned / watch.peak_mib - 1
        print(f"planned {planned} MiB, used {watch.peak_mib}: {error:+.1%}", flush=True)
        for run in range(arguments.runs):
            busy = processes_on_card()
            seconds_until(lambda: workers(server)["primary"]["state"] == "unloaded", time.perf_counter())
            time.sleep(1)
            idle, idle_mib = processes_on_card(), vram().used_mib
            first, _ = walk(server.url, chain[: PROMPT_TOKENS + (1 + run) * TURN_TOKENS], ANSWER_TOKENS)
            print(
                f"{len(busy)} processes on the card, then {len(idle)} with {idle_mib} MiB; next turn in {first:.2f} s"
            )
            if idle or not busy:
                sys.exit("the card was not given back, or nvidia-smi sees no process")
    if abs(error) > MOST_ERROR:
        sys.exit("the plan is off")


if __name__ == "__main__":
    main()
