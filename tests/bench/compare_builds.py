#!/usr/bin/env python3
"""Compare two builds of Terrace on the same files, in one run.

bits   fails unless the builds' top-5 logprobs are equal, over a prompt of 300 tokens and 48 more, in each KV type
speed  times the builds by turns, and prints each one's median prefill and decode, with the new one's ratio to the old
"""

import argparse
import json
import statistics
import sys
from pathlib import Path
from typing import Any

from client import post_completion
from footprint import wait_until_idle
from serving import serve
from time_server import complete, time_runs

PROMPT_TOKENS, NEW_TOKENS = 2048, 256


def made_up_prompt(tokens: int, seed: int) -> list[int]:
    """Token ids that every vocabulary has. Each seed starts differently, so the prefix cache skips nothing."""
    return [100 + (seed + index * index) % 397 for index in range(tokens)]


def logprobs(binary: str, model: str, flags: list[str]) -> Any:
    body = {"prompt": made_up_prompt(300, 0), "max_tokens": 48, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    with serve(binary, model, flags) as server:
        # An echoed prompt is scored in small windows, and a plain one is prefilled in a large one: both are compared.
        answers = [json.load(post_completion(server.url, body | {"echo": echo})) for echo in (False, True)]
    tops = [answer["choices"][0]["logprobs"]["top_logprobs"] for answer in answers]
    if [len(top) for top in tops] != [48, 348]:
        sys.exit(f"{model}: an answer lacks logprobs")
    return tops


def compare_bits(builds: list[str], model: str, flags: list[str], kv_types: list[str]) -> None:
    for kv in kv_types:
        old, new = (logprobs(build, model, [*flags, "--kv", kv]) for build in builds)
        if old != new:
            sys.exit(f"{model} with --kv {kv} {' '.join(flags)}: the logprobs differ")
        print(f"{Path(model).name} with --kv {kv} {' '.join(flags)}: equal", flush=True)


def speeds(binary: str, model: str, flags: list[str]) -> tuple[list[float], list[float]]:
    """Tokens a second in prefill, and in decode, for three runs after a warm-up."""
    chain = Path(f"{model}.chain")
    with serve(binary, model, flags) as server:
        wait_until_idle(server.pid, 600)
        if chain.exists():
            return time_runs(server.url, json.loads(chain.read_text()), PROMPT_TOKENS, NEW_TOKENS)
        prompts = [made_up_prompt(PROMPT_TOKENS, seed) for seed in range(4)]
        times = [complete(server.url, prompt, NEW_TOKENS, ignore_eos=True)[1:] for prompt in prompts][1:]
    return [PROMPT_TOKENS / first for first, _ in times], [(NEW_TOKENS - 1) / (last - first) for first, last in times]


def compare_speed(builds: list[str], model: str, flags: list[str], rounds: int) -> None:
    runs: list[list[tuple[list[float], list[float]]]] = [[], []]
    for round_number in range(rounds):
        for side in (0, 1) if round_number % 2 == 0 else (1, 0):
            runs[side].append(speeds(builds[side], model, flags))
    for index, work in enumerate(["prefill", "decode"]):
        old, new = ([speed for run in side for speed in run[index]] for side in runs)
        spreads = [f"{statistics.median(side):.1f} ({min(side):.0f}-{max(side):.0f})" for side in (old, new)]
        ratio = statistics.median(new) / statistics.median(old)
        print(f"{Path(model).name} {' '.join(flags)}: {work} {spreads[0]} -> {spreads[1]}, {ratio:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["bits", "speed"])
    parser.add_argument("old", help="a terrace binary")
    parser.add_argument("new", help="another")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--flags", default="", help="for both servers, as in --flags='--device host'")
    parser.add_argument("--kv", nargs="+", default=["f16", "f32", "int8"], help="for bits")
    parser.add_argument("--rounds", type=int, default=2, help="for speed: how often each build is started")
    arguments = parser.parse_args()
    builds, flags = [arguments.old, arguments.new], arguments.flags.split()
    for model in arguments.models:
        if arguments.what == "bits":
            compare_bits(builds, model, flags, arguments.kv)
        else:
            compare_speed(builds, model, flags, arguments.rounds)


if __name__ == "__main__":
    main()
