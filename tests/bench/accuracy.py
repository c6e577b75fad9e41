#!/usr/bin/env python3
"""Compare a server's accuracy with llama.cpp's on the same model file and the same tokens.

`perplexity` and `kl` record llama.cpp's results in a small file. `check` needs only that file, numpy and a running
`terrace serve`, and fails if perplexity differs by more than 1%, or if KL from the F32 result is more than twice
llama.cpp's. `wide` does it all for made-up models at the real widths, several at a time: it writes each, records it
unless the folder has its recording, serves it and checks it.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
from client import post_completion
from families import FAMILIES
from footprint import cores
from hybrids import SHAPES
from serving import serve

# llama-perplexity cuts the text into chunks, and scores the tokens after the middle of each: 2,044 in all.
CHUNKS, CHUNK_TOKENS = 4, 1024
FIRST_SCORED = CHUNK_TOKENS // 2 + 1
TOPICS = ["objects", "execmodel", "calls", "comparisons", "assignment"]
TOP = 20
PERPLEXITY_TOLERANCE, KL_FACTOR = 0.01, 2.0
EXACT_FLAGS = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
# The slowest come first, so that the jobs end together.
WIDE_MODELS = [
    "glm-4.5-air",
    "minimax-m2",
    "qwen4-35b",
    "qwen3-next",
    "gpt-oss-20b",
    "gemma4",
    "glm-4.7-flash",
    "flint",
]


class LlamaRun(NamedTuple):
    log: str
    # (chunk, position)
    tokens: np.ndarray
    # (scored token, vocabulary)
    logprobs: np.ndarray


def run(command: list[str | Path]) -> str:
    # llama.cpp runs on the CPU, since its F32 products on a card are rounded to fewer bits.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace", env=environment
    )
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stdout[-2000:]}")
    return done.stdout


def run_llama(programs: Path, model: Path, flags: list[str]) -> LlamaRun:
    with tempfile.TemporaryDirectory() as scratch:
        text, logits = Path(scratch, "text"), Path(scratch, "logits")
        text.write_text("\n".join(topics[topic] for topic in TOPICS))
        sizes = ["-c", str(CHUNK_TOKENS), "-b", str(CHUNK_TOKENS), "--chunks", str(CHUNKS), "--no-warmup"]
        log = run([programs / "llama-perplexity", "-m", model, "-f", text, "--save-all-logits", logits, *sizes, *flags])
        data = logits.read_bytes()
    # A tag of 8 bytes, three sizes and the tokens; then a row for each scored token.
    vocab = int(np.frombuffer(data, np.int32, 3, 8)[1])
    tokens = np.frombuffer(data, np.int32, CHUNKS * CHUNK_TOKENS, 20).reshape(CHUNKS, CHUNK_TOKENS)
    row = np.dtype([("step", np.float32), ("floor", np.float32), ("steps", np.uint16, vocab + vocab % 2)])
    rows = np.frombuffer(data, row, offset=20 + tokens.nbytes)
    logprobs = rows["floor"][:, None] + rows["step"][:, None] * rows["steps"][:, :vocab]
    return LlamaRun(log, tokens, logprobs)


def record_perplexity(programs: Path, model: Path, recording: Path, threads: int) -> None:
    llama = run_llama(programs, model, ["-t", str(threads)])
    if not (estimate := re.search(r"Final estimate: PPL = ([\d.]+)", llama.log)):
        sys.exit(f"llama-perplexity gave no estimate:\n{llama.log[-2000:]}")
    np.savez(recording, tokens=llama.tokens, perplexity=float(estimate[1]))


def record_kl(programs: Path, model: Path, recording: Path, threads: int) -> None:
    """The F32 result is llama.cpp's on the same weights decoded to F32, with an f32 KV cache."""
    llama = run_llama(programs, model, ["-t", str(threads)])
    with tempfile.TemporaryDirectory(dir=model.parent) as scratch:
        decoded = Path(scratch, "f32.gguf")
        run([programs / "llama-quantize", "--allow-requantize", model, decoded, "F32", str(threads)])
        exact = run_llama(programs, decoded, ["-t", str(threads), *EXACT_FLAGS])
    np.savez(recording, tokens=llama.tokens, llama=llama.logprobs, exact=exact.logprobs)


def score(url: str, tokens: np.ndarray, column: str) -> np.ndarray:
    """One column of the server's logprobs, for the tokens that llama-perplexity scores."""
    cells = []
    for chunk in tokens.tolist():
        answer = json.load(post_completion(url, {"prompt": chunk, "max_tokens": 0, "echo": True, "logprobs": TOP}))
        cells += answer["choices"][0]["logprobs"][column][FIRST_SCORED:]
    return np.array(cells, np.float64)


def mean_kl(exact: np.ndarray, other: np.ndarray) -> float:
    """The mean KL divergence between rows of logprobs, which are normalised again because recordings are rounded."""
    p, q = (rows - np.logaddexp.reduce(rows, 1, np.float64, keepdims=True) for rows in (exact, other))
    return float((np.exp(p) * (p - q)).sum(1).mean())


def with_rest(logprobs: np.ndarray) -> np.ndarray:
    """Adds to each row, as one more outcome, the total probability of all other tokens."""
    rest = 1 - np.exp(logprobs, dtype=np.float64).sum(1)
    return np.column_stack([logprobs, np.log(np.maximum(rest, 1e-9))])


def check_perplexity(url: str, recording: Any) -> bool:
    logprobs = score(url, recording["tokens"], "token_logprobs")
    ours, theirs = np.exp(-logprobs.mean()), float(recording["perplexity"])
    print(f"perplexity over {len(logprobs)} tokens: {ours:.4f}, llama.cpp {theirs:.4f} ({ours / theirs - 1:+.2%})")
    return bool(abs(ours / theirs - 1) <= PERPLEXITY_TOLERANCE)


def check_kl(url: str, recording: Any, label: str = "") -> bool:
    """The server reports only its top tokens, so both engines are judged on those and on the sum of the rest."""
    top = score(url, recording["tokens"], "top_token_logprobs")
    exact, llama = (np.take_along_axis(recording[name], top[..., 0].astype(int), 1) for name in ("exact", "llama"))
    ours, theirs = (mean_kl(with_rest(exact), with_rest(rows)) for rows in (top[..., 1], llama))
    print(
        f"{label}mean KL from F32 over {len(top)} tokens: {ours:.5f},"
        f" llama.cpp {theirs:.5f} ({ours / theirs:.2f} times);"
        f" llama.cpp over the whole vocabulary {mean_kl(recording['exact'], recording['llama']):.5f}",
        flush=True,
    )
    return ours <= KL_FACTOR * theirs


def check(arguments: argparse.Namespace) -> None:
    recording = np.load(arguments.recording)
    if not (check_perplexity if "perplexity" in recording else check_kl)(arguments.url, recording):
        sys.exit("outside the bound")


def check_wide(arguments: argparse.Namespace) -> None:
    began, threads = time.monotonic(), max(1, cores() // arguments.jobs)
    arguments.folder.mkdir(parents=True, exist_ok=True)

    def holds(name: str) -> bool:
        model, recording = (arguments.folder / f"wide-{name}.{suffix}" for suffix in ("gguf", "npz"))
        writer = Path(__file__).with_name("make_family_model.py" if name in FAMILIES else "make_hybrid_model.py")
        try:
            run([sys.executable, writer, arguments.source, name, model, "--wide"])
            if not recording.exists():
                record_kl(arguments.programs, model, recording, threads)
            if not arguments.terrace:
                return True
            flags = ["--max-context", str(2 * CHUNK_TOKENS), "--threads", str(threads), *arguments.flags.split()]
            with serve(arguments.terrace, str(model), flags) as server:
                return check_kl(server.url, np.load(recording), f"[{time.monotonic() - began:3.0f} s] {name}: ")
        except (Exception, SystemExit) as error:
            print(f"{name}: {type(error).__name__}: {error}", flush=True)
            return False
        finally:
            model.unlink(missing_ok=True)

    with ThreadPoolExecutor(arguments.jobs) as pool:
        failed = [name for name, ok in zip(arguments.models, pool.map(holds, arguments.models), strict=True) if not ok]
    if failed:
        sys.exit(f"failed or outside the bound: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    programs = "the folder of llama-perplexity and llama-quantize"
    for name, record in (("perplexity", record_perplexity), ("kl", record_kl)):
        command = commands.add_parser(name)
        command.add_argument("programs", type=Path, help=programs)
        command.add_argument("model", type=Path)
        command.add_argument("recording", type=Path, help="the .npz file to write")
        command.set_defaults(action=lambda a, record=record: record(a.programs, a.model, a.recording, cores()))
    command = commands.add_parser("wide")
    command.add_argument("programs", type=Path, help=programs)
    command.add_argument("source", type=Path, help="llama.cpp's source, or just its gguf-py")
    command.add_argument("folder", type=Path, help="for the recordings, and for a few GB a job while it runs")
    command.add_argument("--terrace", help="the binary; without it, the models are only recorded")
    command.add_argument("--flags", default="", help="for Terrace, as in --flags='--device host'")
    command.add_argument("--models", nargs="+", choices=[*FAMILIES, *SHAPES], default=WIDE_MODELS)
    command.add_argument("--jobs", type=int, default=max(1, cores() // 4), help="they share the cores")
    command.set_defaults(action=check_wide)
    command = commands.add_parser("check")
    command.add_argument("url", help="of a server with the model that was recorded")
    command.add_argument("recording", type=Path)
    command.set_defaults(action=check)
    arguments = parser.parse_args()
    arguments.action(arguments)


if __name__ == "__main__":
    main()
