#!/usr/bin/env python3
"""Time what a day's work asks of a server on the yardstick, from the client's side.

turns    the time to the first token of a conversation's first turn and of its second, with --others between them
kill     the longest gap in a stream when the primary gets SIGKILL (a Terrace on this machine only)

The first works with any OpenAI-compatible server. It fails if an answer leaves the chain.
"""

import argparse
import json
import threading
from pathlib import Path

from restart_gap import kill_during_stream, stream
from serving import Endpoint
from time_server import prompt_to, walk

ANSWER_TOKENS, MESSAGE_TOKENS = 32, 64


def turns(url: str, chain: list[int], arguments: argparse.Namespace) -> None:
    prompt = prompt_to(chain, 1000, arguments.turn_tokens)
    first, _ = walk(url, prompt, ANSWER_TOKENS)
    for other in range(arguments.others):
        walk(url, prompt_to(chain, 1001 + other, arguments.turn_tokens), 1)
    answer, message = chain[1000 : 1000 + ANSWER_TOKENS], prompt_to(chain, 2000, MESSAGE_TOKENS)
    second, _ = walk(url, prompt + answer + message, ANSWER_TOKENS)
    print(f"turns: first {first:.3f} s, second {second:.3f} s ({second / first:.1%})", flush=True)


def kill(url: str, chain: list[int], arguments: argparse.Namespace) -> None:
    def body(prompt: list[int]) -> dict[str, object]:
        return {"prompt": prompt, "max_tokens": arguments.new_tokens, "temperature": 0, "stream": True}

    # The answer depends on the last word alone, so that word gives the expected text. The long prompt stays new.
    prompt = prompt_to(chain, 3000, arguments.kill_tokens)
    expected, _ = stream(url, body(prompt[-1:]), threading.Event())
    gap, gone, ready = kill_during_stream(Endpoint(url), body(prompt), "primary", expected)
    print(f"kill: longest gap {gap:.3f} s, old process gone {gone:.3f} s, new one ready {ready:.3f} s", flush=True)


def main() -> None:
    parts = {"turns": turns, "kill": kill}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("model", help="the file that make_model.py or make_hybrid_model.py wrote")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--turn-tokens", type=int, default=16000)
    parser.add_argument("--others", type=int, default=0, help="conversations as long, to push the first off the card")
    parser.add_argument("--kill-tokens", type=int, default=30000)
    parser.add_argument("--new-tokens", type=int, default=256)
    arguments = parser.parse_args()
    chain = json.loads(Path(f"{arguments.model}.chain").read_text())

    walk(arguments.url, prompt_to(chain, 1, 256), ANSWER_TOKENS)
    for part in arguments.parts:
        parts[part](arguments.url, chain, arguments)


if __name__ == "__main__":
    main()
