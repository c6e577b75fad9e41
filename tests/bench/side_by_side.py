#!/usr/bin/env python3
"""Time Terrace and llama.cpp in one run, with the same file and client.

cache    decode and prefill on the yardstick, by the share of experts on the card
context  Terrace's decode on the yardstick, by the prompt's length
prose    decode of free prose on the default model in Q4_K_M, with half of the experts on the card
cpu      the same model on the CPU alone

It fails if a timed configuration's top-5 logprobs differ by a bit from those of `--expert-cache 100% --spec 1`.
"""

import argparse
import json
import os
import socket
import statistics
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from client import post_completion
from serving import Server, serve
from speculation import ESSAY, STORY, decode
from time_server import RUNS, TOKENS_BETWEEN_RUNS, complete, time_run

RIVAL = "-c 8192 -np 1 -fa on -b 2048 -ub 2048 --fit off --load-mode none"
ON_CARD = "-ngl 99 -t 15"
# The rival's best flags for decode, by Terrace's --expert-cache. For prefill at 25%, whole layers are better.
RIVAL_CACHES = {"25%": "-cmoe --moe-cache-mib 3888", "50%": "-cmoe --moe-cache-mib 7776", "100%": ""}
RIVAL_WHOLE_LAYERS = "-ncmoe 36"
PROSE = [STORY, ESSAY, "Explain at length how a steam engine works."]


@contextmanager
def serve_rival(arguments: argparse.Namespace, model: str, flags: str, card: bool = True) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [arguments.llama_server, "-m", model, "--port", str(port), *f"{RIVAL} {flags}".split()]
    environment = os.environ | ({} if card else {"CUDA_VISIBLE_DEVICES": ""})
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.05)
            yield f"http://127.0.0.1:{port}"
        finally:
            process.kill()


def vram() -> str:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader", "--id=0"]
    return subprocess.check_output(query, text=True).strip()


def walk(url: str, chain: list[int], prompt_tokens: int = 2048, new_tokens: int = 512) -> str:
    """As time_server.py does it."""
    runs = [time_run(url, chain[run * TOKENS_BETWEEN_RUNS :], prompt_tokens, new_tokens) for run in range(RUNS)]
    prefill, decoding = (statistics.median(speeds) for speeds in zip(*runs[1:], strict=True))
    return f"prefill {prefill:.0f} tok/s, decode {decoding:.1f} tok/s, VRAM {vram()}"


def logprobs(url: str, prompt: list[int] | str) -> Any:
    with post_completion(url, {"prompt": prompt, "max_tokens": 48, "temperature": 0, "logprobs": 5}) as response:
        return json.load(response)["choices"][0]["logprobs"]


@contextmanager
def checked(arguments: argparse.Namespace, model: str, flags: str, probe: tuple[Any, Any]) -> Iterator[Server]:
    """A server whose logprobs for the probe's prompt are compared, after it was timed, with the probe's."""
    with serve(arguments.terrace, model, flags.split()) as server:
        yield server
        if logprobs(server.url, probe[0]) != probe[1]:
            sys.exit(f"{flags} changes the logprobs")


def make_probe(arguments: argparse.Namespace, model: str, device: str, prompt: list[int] | str) -> tuple[Any, Any]:
    with serve(arguments.terrace, model, f"--device {device} --expert-cache 100% --spec 1".split()) as server:
        return prompt, logprobs(server.url, prompt)


def window_budget(server: Server, since: dict[str, int]) -> str:
    spent = {name: total - since.get(name, 0) for name, total in server.status()["timing"].items()}
    parts = [
        f"{name[:-3]} {ns / spent['windows'] / 1e3:.0f}" for name, ns in spent.items() if name[-3:] == "_ns" and ns
    ]
    return f"{', '.join(parts)} µs; {spent['cpu_experts'] / spent['windows']:.1f} experts on the CPU"


def cache(arguments: argparse.Namespace) -> None:
    model, chain = arguments.yardstick, json.loads(Path(f"{arguments.yardstick}.chain").read_text())
    probe = make_probe(arguments, model, "0", chain[-300:])
    for share in ["12.5%", "25%", "50%", "75%", "100%"]:
        began = time.perf_counter()
        with checked(arguments, model, f"--device 0 --expert-cache {share}", probe) as server:
            print(f"Terrace   {share:5} ready in {time.perf_counter() - began:.1f} s, {walk(server.url, chain)}")
            print(f"  a greedy window: {window_budget(server, {})}")
            greedy = server.status()["timing"]
            sampled = {"prompt": chain[:16], "max_tokens": 128, "temperature": 0.8, "top_k": 40, "ignore_eos": True}
            post_completion(server.url, sampled).read()
            print(f"  a sampled one:   {window_budget(server, greedy)}")
        if share in RIVAL_CACHES:
            began = time.perf_counter()
            with serve_rival(arguments, model, f"{ON_CARD} {RIVAL_CACHES[share]}") as url:
                print(f"llama.cpp {share:5} ready in {time.perf_counter() - began:.1f} s, {walk(url, chain)}")
    with serve_rival(arguments, model, f"{ON_CARD} {RIVAL_WHOLE_LAYERS}") as url:
        print(f"llama.cpp 25% as whole layers, 16 new tokens: {walk(url, chain, new_tokens=16)}")


def context(arguments: argparse.Namespace) -> None:
    model, chain = arguments.yardstick, json.loads(Path(f"{arguments.yardstick}.chain").read_text())
    probe = make_probe(arguments, model, "0", chain[-300:])
    with checked(arguments, model, "--device 0 --expert-cache 100% --max-context 32768", probe) as server:
        for start, tokens in enumerate([2048, 2048, 8192, 32000]):
            prefill, decoding = time_run(server.url, chain[start:], tokens, 256)
            if start:
                print(
                    f"Terrace, all experts, {tokens} tokens: prefill {prefill:.0f} tok/s, decode {decoding:.1f} tok/s"
                )


def write_prose(url: str, new_tokens: int) -> float:
    decode(url, ["Describe a harbour."], 32)
    return statistics.median(decode(url, [prompt], new_tokens)[0] for prompt in PROSE)


def prose(arguments: argparse.Namespace) -> None:
    model = arguments.model
    with checked(arguments, model, "--device 0 --expert-cache 50%", make_probe(arguments, model, "0", STORY)) as server:
        print(f"Terrace, prose at 50%: {write_prose(server.url, 256):.1f} tok/s, VRAM {vram()}")
    for flags in ["-cmoe --moe-cache-mib 349", "-ncmoe 12"]:
        with serve_rival(arguments, model, f"{ON_CARD} {flags}") as url:
            print(f"llama.cpp {flags}: {write_prose(url, 256):.1f} tok/s, VRAM {vram()}")


def cpu(arguments: argparse.Namespace) -> None:
    def measure(url: str) -> str:
        seconds = [complete(url, list(range(1000 + run, 1512 + run)), 4)[1] for run in range(RUNS)]
        return f"prefill {512 / statistics.median(seconds[1:]):.0f} tok/s, decode {write_prose(url, 128):.1f} tok/s"

    model, threads = arguments.model, len(os.sched_getaffinity(0))
    with checked(arguments, model, "--device host", make_probe(arguments, model, "host", STORY)) as server:
        print(f"Terrace, CPU alone: {measure(server.url)}")
    # The rival's threads spin at barriers, so it may do better with some cores left to the client.
    for count in sorted({threads, max(1, threads * 3 // 4)}):
        with serve_rival(arguments, model, f"-ngl 0 -t {count}", card=False) as url:
            print(f"llama.cpp, {count} threads: {measure(url)}")


def main() -> None:
    parts = {"cache": cache, "context": context, "prose": prose, "cpu": cpu}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("terrace", help="the binary")
    parser.add_argument("llama_server", help="the binary that build_peer.sh made")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--yardstick", default="yardstick.gguf", help="the file that make_model.py wrote")
    parser.add_argument("--model", default="granite-q4_k_m.gguf", help="the default model in Q4_K_M")
    arguments = parser.parse_args()
    for part in arguments.parts:
        parts[part](arguments)


if __name__ == "__main__":
    main()
