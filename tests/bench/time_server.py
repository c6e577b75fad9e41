#!/usr/bin/env python3
"""Time any OpenAI-compatible server that serves the yardstick model, from the client's side.

Sends one warm-up and then the timed greedy requests, each from a fresh part of the chain, and prints the medians.
It fails if an answer leaves the chain.
"""

import argparse
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from client import post_completion

RUNS, TOKENS_BETWEEN_RUNS = 4, 3000
# A prompt takes at most this much of the chain. A longer one starts with the chain's last words, backwards, which are
# of no use to prompt lookup.
CHAIN_TOKENS, FILLER_WORDS = 8192, 4096


def complete(url: str, prompt: list[int] | str, new_tokens: int, **fields: Any) -> tuple[str, float, float]:
    """Streams a greedy completion, and returns its text and the seconds to its first and last chunks."""
    body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "stream": True, **fields}
    text, times, began = "", [], time.perf_counter()
    for line in post_completion(url, body):
        if line.startswith(b"data: {"):
            if "choices" not in (event := json.loads(line[6:])):
                sys.exit(f"the stream failed: {event}")
            piece = "".join(choice["text"] for choice in event["choices"])
            if piece:
                text += piece
                times.append(time.perf_counter() - began)
    return text, times[0], times[-1]


def prompt_to(chain: list[int], end: int, tokens: int) -> list[int]:
    """A prompt whose answer starts at `chain[end]`. Its other words run backwards, so prompt lookup finds no drafts."""
    return [chain[(end - tokens + 1 - index) % len(chain)] for index in range(tokens - 1)] + [chain[end - 1]]


def walk(url: str, prompt: list[int], new_tokens: int, **fields: Any) -> tuple[float, float]:
    """Decodes along the chain, and returns the seconds to the first and to the last token."""
    text, first, last = complete(url, prompt, new_tokens, **fields)
    if len(set(text.split())) != new_tokens:
        sys.exit(f"the answer left the chain: {text[:200]!r}")
    return first, last


def time_run(url: str, chain: list[int], prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
    """Tokens a second in prefill and in decode, from the start of `chain`."""
    walked = min(prompt_tokens, CHAIN_TOKENS)
    # The filler's start differs from run to run, or a prefix cache would skip it.
    filler = [chain[-1 - (len(chain) + index) % FILLER_WORDS] for index in range(prompt_tokens - walked)]
    text, first, last = complete(url, filler + chain[:walked], new_tokens)
    words = text.split()
    final_word = complete(url, [chain[walked + new_tokens - 2]], 1)[0].strip()
    if len(set(words)) != new_tokens or words[-1] != final_word:
        sys.exit(f"the answer left the chain: {text[:200]!r}")
    return prompt_tokens / first, (new_tokens - 1) / (last - first)


def time_runs(
    url: str, chain: list[int], prompt_tokens: int, new_tokens: int, runs: int = RUNS - 1
) -> tuple[list[float], list[float]]:
    """Each run's speed in prefill, and in decode, after a warm-up."""
    time_run(url, chain, min(prompt_tokens, CHAIN_TOKENS), new_tokens)
    speeds = [time_run(url, chain[(1 + run) * TOKENS_BETWEEN_RUNS :], prompt_tokens, new_tokens) for run in range(runs)]
    return [prefill for prefill, _ in speeds], [decode for _, decode in speeds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("model", help="a full-size file with made-up weights, beside its chain")
    parser.add_argument("prompt_tokens", type=int, nargs="?", default=2048)
    parser.add_argument("new_tokens", type=int, nargs="?", default=512)
    parser.add_argument("--runs", type=int, choices=range(1, RUNS), default=RUNS - 1)
    arguments = parser.parse_args()
    chain = json.loads(Path(f"{arguments.model}.chain").read_text())

    prefill, decode = time_runs(arguments.url, chain, arguments.prompt_tokens, arguments.new_tokens, arguments.runs)
    print(
        f"prefill {statistics.median(prefill):.0f} tok/s, decode {statistics.median(decode):.1f} tok/s"
        f" ({min(decode):.1f}-{max(decode):.1f})"
    )


if __name__ == "__main__":
    main()
