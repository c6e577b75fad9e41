#!/usr/bin/env python3
"""Time speculation and pipelining on a chat model, from the client's side.

`lookup` runs on one stage. `pipeline` and `overlap` run on two `host` stages, and want two and three times --threads in
cores. Servers take turns, so that drift hits all alike. It fails if any setting changes an answer.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from client import post_completion
from serving import Server, serve

SOURCE = (Path(__file__).parent.parent / "data" / "inventory.py").read_text()
EDIT = f"Rename `count` to `quantity` everywhere in this file, and print the whole file.\n\n```python\n{SOURCE}```"
STORY = "Write a long story about a lighthouse keeper who finds a map."
ESSAY = "Write a long essay on why cities grow beside rivers."


@dataclass
class Answer:
    text: str
    tokens: int
    first_seconds: float
    last_seconds: float


def chat(url: str, prompt: str, max_tokens: int) -> Answer:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": max_tokens, "temperature": 0}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with post_completion(url, body, "/v1/chat/completions") as response:
        lines = [(time.perf_counter(), line) for line in response if line.startswith(b"data: {")]
    events = [(seconds, json.loads(line[6:])) for seconds, line in lines]
    deltas = [(seconds, choice["delta"]) for seconds, event in events for choice in event["choices"]]
    times, pieces = zip(
        *((seconds, delta["content"]) for seconds, delta in deltas if delta.get("content")), strict=True
    )
    return Answer("".join(pieces), events[-1][1]["usage"]["completion_tokens"], times[0], times[-1])


def decode(url: str, prompts: list[str], max_tokens: int) -> tuple[float, tuple[str, ...]]:
    """Sends the prompts at once. Returns the tokens a second after the first token, and the texts."""
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(lambda prompt: chat(url, prompt, max_tokens), prompts))
    seconds = max(answer.last_seconds for answer in answers) - min(answer.first_seconds for answer in answers)
    return (sum(answer.tokens for answer in answers) - 1) / seconds, tuple(answer.text for answer in answers)


def window_counts(server: Server) -> dict[str, int]:
    status = server.status()
    return {**status["windows"], "swaps": status["experts"]["swaps"]}


def compare(
    arguments: argparse.Namespace, common: str, settings: list[str], tasks: dict[str, list[str]], max_tokens: int
) -> None:
    """Prints each task's median speed under each of `settings`, against that under the first."""
    with ExitStack() as stack:
        starts = (serve(arguments.terrace, arguments.model, f"{common} {flags}".split()) for flags in settings)
        servers = [stack.enter_context(start) for start in starts]
        for task, prompts in tasks.items():
            for server in servers:
                decode(server.url, prompts, 16)
            counts_before = [window_counts(server) for server in servers]
            runs = [[decode(server.url, prompts, max_tokens) for server in servers] for _ in range(arguments.runs)]
            if len({texts for run in runs for _, texts in run}) > 1:
                sys.exit(f"the answers to {task} differ")
            speeds = [statistics.median(speed for speed, _ in setting) for setting in zip(*runs, strict=True)]
            print(f"{task}, {common}")
            for flags, server, speed, before in zip(settings, servers, speeds, counts_before, strict=True):
                counts = ", ".join(f"{name} {n - before[name]}" for name, n in window_counts(server).items())
                print(f"  {flags or 'defaults':40} {speed:7.1f} tok/s {speed / speeds[0]:6.3f}x  {counts}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["lookup", "pipeline", "overlap"])
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--terrace", default="terrace", help="the binary")
    parser.add_argument("--lookup-flags", default="--device auto", help="for both servers of `lookup`")
    parser.add_argument("--threads", type=int, default=4, help="for each `host` worker")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    two_stages = f"--device host,host --threads {arguments.threads}"
    edit, depths = {"editing a file": [EDIT]}, ["--pipeline-windows 1", "--pipeline-windows 2"]

    if "lookup" in arguments.parts:
        tasks = edit | {"a story": [STORY], "an essay": [ESSAY]}
        compare(arguments, arguments.lookup_flags, ["--spec 1", ""], tasks, 384)
    if "pipeline" in arguments.parts:
        resident = f"{two_stages} --expert-cache 100%"
        compare(arguments, resident, depths, edit, 256)
        one_at_a_time = f"{depths[0]} --parallel 1"
        compare(arguments, f"{resident} --spec 1", [one_at_a_time, *depths], {"two requests": [STORY, ESSAY]}, 64)
    if "overlap" in arguments.parts:
        table = [f"{depth} --adapt {mode}" for mode in ("blocking", "overlap") for depth in depths]
        compare(arguments, f"{two_stages} --expert-cache 50%", table, edit, 192)


if __name__ == "__main__":
    main()
