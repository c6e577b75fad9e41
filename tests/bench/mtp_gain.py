#!/usr/bin/env python3
"""Time decode with and without the draft layer, on a full-size file of make_hybrid_model.py.

Its chain never repeats, so lookup finds nothing, and every draft is the layer's.
"""

import argparse
import json
import statistics
from pathlib import Path

from serving import Server, serve
from time_server import time_runs

PROMPT_TOKENS = 16


def measure(server: Server, chain: list[int], new_tokens: int) -> tuple[float, dict[str, int]]:
    """The median tokens a second after a warm-up, and the windows' counts over all runs."""
    _, speeds = time_runs(server.url, chain, PROMPT_TOKENS, new_tokens)
    return statistics.median(speeds), server.status()["windows"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("terrace", help="the binary")
    parser.add_argument("model", help="with MODEL.mtp and MODEL.chain beside it")
    parser.add_argument("--flags", default="--device 0", help="for every server")
    parser.add_argument("--new-tokens", type=int, default=512)
    arguments = parser.parse_args()
    chain = json.loads(Path(f"{arguments.model}.chain").read_text())
    mtp = ["--mtp", f"{arguments.model}.mtp"]
    settings = {"--mtp off": ["--mtp", "off"], "MTP": mtp, "MTP, every draft": [*mtp, "--spec-min-p", "0"]}

    speeds = []
    for name, flags in settings.items():
        with serve(arguments.terrace, arguments.model, arguments.flags.split() + flags) as server:
            speed, windows = measure(server, chain, arguments.new_tokens)
        speeds.append(speed)
        counts = ", ".join(f"{kind} {count}" for kind, count in windows.items())
        print(f"{name:18} {speed:7.1f} tok/s {speed / speeds[0]:6.3f}x  {counts}", flush=True)


if __name__ == "__main__":
    main()
