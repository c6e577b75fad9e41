"""What side_by_side.py measures on a running server, from the client's side.

A figure is in tokens a second unless its name gives another unit. Each measurement and each run has a part of the
chain to itself, the same for both engines, so that no cache has seen its prompt.
"""

import hashlib
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from client import post_completion
from compare_builds import made_up_prompt
from footprint import idle_percent
from serving import Server
from speculation import ESSAY, STORY
from speculation import decode as chat_speed
from time_server import complete, prompt_to, time_run, walk

Figures = dict[str, Any]

PROMPT_TOKENS, ANSWER_TOKENS, SHORT_PROMPT_TOKENS = 2048, 256, 32
TURN_TOKENS, TURN_ANSWER_TOKENS = (32, 128, 192, 300, 1024), 20
CLIFF_TOKENS = (14, 18)
CLIENTS, PENALTY_PROMPT_TOKENS = 4, 30_000
MOST_RUNS, TOKENS_BETWEEN_RUNS = 4, 2500
STRING_SCHEMA = {"type": "json_schema", "json_schema": {"name": "text", "schema": {"type": "string"}}}
PROSE = [STORY, ESSAY, "Explain at length how a steam engine works.", "Describe a year on a farm, month by month."]


@dataclass
class Trial:
    server: Server
    is_terrace: bool
    # Empty for a model with real weights.
    chain: list[int]
    run: int

    def start(self, offset: int) -> int:
        return (1 + self.run) * TOKENS_BETWEEN_RUNS + offset

    def walk(self, offset: int, prompt_tokens: int, new_tokens: int) -> tuple[float, float]:
        return time_run(self.server.url, self.chain[self.start(offset) :], prompt_tokens, new_tokens)

    def decode_speed(self, prompt: list[int], **fields: Any) -> float:
        first, last = walk(self.server.url, prompt, ANSWER_TOKENS, **fields)
        return (ANSWER_TOKENS - 1) / (last - first)

    @contextmanager
    def window_budget(self, into: Figures, prefix: str = "") -> Iterator[None]:
        """Records the mean times and counts of Terrace's decode windows over the `with` block."""
        if not self.is_terrace:
            yield
            return
        before = self.server.status()
        yield
        after = self.server.status()
        timing, experts, drafts = (
            {name: count - before[key][name] for name, count in after[key].items()}
            for key in ("timing", "experts", "windows")
        )
        totals = {f"{name}_us": timing[f"{name}_ns"] / 1e3 for name in ("stage", "gap", "cpu_wait", "cpu_busy")}
        totals |= {"cpu_experts": timing["cpu_experts"], "pulled": experts["pulled"], "swaps": experts["swaps"]}
        totals |= {name: drafts[name] for name in ("drafted", "accepted")}
        into |= {prefix + name: total / timing["windows"] for name, total in totals.items() if total}


def warm_up(server: Server, chain: list[int]) -> None:
    if chain:
        time_run(server.url, chain, PROMPT_TOKENS, 64)
    else:
        chat_speed(server.url, ["Describe a harbour."], 32)


def prefill(trial: Trial) -> Figures:
    """A prompt of 2,048 tokens."""
    return {"prefill": trial.walk(1, PROMPT_TOKENS, 2)[0]}


def decode(trial: Trial) -> Figures:
    """A prompt of 2,048 tokens and an answer of 256, with where a window's time goes."""
    budget: Figures = {}
    with trial.window_budget(budget):
        speeds = trial.walk(0, PROMPT_TOKENS, ANSWER_TOKENS)
    return {"prefill": speeds[0], "decode": speeds[1]} | budget


def behind(trial: Trial, prompt_tokens: int) -> Figures:
    # A long prompt takes much of the chain, so its runs start close together.
    speeds = time_run(trial.server.url, trial.chain[100 * (1 + trial.run) :], prompt_tokens, ANSWER_TOKENS)
    return {f"prefill_{prompt_tokens}": speeds[0], f"decode_{prompt_tokens}": speeds[1]}


def long(trial: Trial) -> Figures:
    """A prompt of 32,000 tokens, and decode behind it."""
    return behind(trial, 32_000)


def huge(trial: Trial) -> Figures:
    """A prompt of 130,000 tokens, and decode behind it."""
    return behind(trial, 130_000)


def context(trial: Trial) -> Figures:
    """Prompts of 512 and 8,192 tokens, and decode behind them."""
    figures: Figures = {}
    for offset, tokens in enumerate((512, 8192), start=2):
        figures[f"prefill_{tokens}"], figures[f"decode_{tokens}"] = trial.walk(offset, tokens, ANSWER_TOKENS)
    return figures


def conversation(trial: Trial, offset: int, new_tokens: Iterable[int]) -> Iterator[float]:
    """The milliseconds to the first token of turns with so many new tokens, behind 2,048 that are cached."""
    words, length = trial.chain[trial.start(offset) :], PROMPT_TOKENS
    walk(trial.server.url, words[:length], TURN_ANSWER_TOKENS)
    for tokens in new_tokens:
        # As while a tool runs.
        time.sleep(0.15)
        # The answer's last token has not run, so it counts as new.
        length += TURN_ANSWER_TOKENS - 1 + tokens
        yield 1e3 * walk(trial.server.url, words[:length], TURN_ANSWER_TOKENS)[0]


def turns(trial: Trial) -> Figures:
    """The first token after 32 to 1,024 new tokens, in a cached conversation of 2,048 and more."""
    times = conversation(trial, 4, TURN_TOKENS)
    return {f"turn_{tokens}_ms": ms for tokens, ms in zip(TURN_TOKENS, times, strict=True)}


def cliff(trial: Trial) -> Figures:
    """The same for 14 and for 18 new tokens, on either side of the largest window that runs as a graph."""
    times = list(conversation(trial, 5, CLIFF_TOKENS * 5))
    return {f"turn_{tokens}_ms": statistics.median(times[nth::2]) for nth, tokens in enumerate(CLIFF_TOKENS)}


def clients(trial: Trial) -> Figures:
    """One client, and four in total."""

    def total_speed(ends: list[int]) -> float:
        prompts = [prompt_to(trial.chain, end, SHORT_PROMPT_TOKENS) for end in ends]
        with ThreadPoolExecutor(len(ends)) as pool:
            began = time.perf_counter()
            list(pool.map(trial.decode_speed, prompts))
            return len(ends) * ANSWER_TOKENS / (time.perf_counter() - began)

    # The clients start far apart in the chain, so that they are routed to different experts.
    ends = [len(trial.chain) * (1 + client) // (CLIENTS + 2) + 300 * trial.run for client in range(CLIENTS + 1)]
    return {"one_client": total_speed(ends[:1]), "four_clients": total_speed(ends[1:])}


def schema(trial: Trial) -> Figures:
    """Terrace alone: a stream under a schema against the same text without, and a plain stream beside each."""
    url = trial.server.url

    # The schema forces a quotation mark, after which the model takes up the chain at some word.
    def quotation(constrained: bool) -> tuple[str, float]:
        fields = {"response_format": STRING_SCHEMA} if constrained else {}
        text, first, last = complete(url, "a" if constrained else '"', ANSWER_TOKENS, **fields)
        return text, (ANSWER_TOKENS - 1) / (last - first)

    def beside(constrained: bool) -> float:
        with ThreadPoolExecutor(1) as pool:
            other = pool.submit(quotation, constrained)
            speed = trial.decode_speed(prompt_to(trial.chain, trial.start(1000), SHORT_PROMPT_TOKENS))
            other.result()
        return speed

    # The first of each also compiles the schema, and brings the text's experts to the card.
    held, free = quotation(True)[0], quotation(False)[0]
    if not f'"{free}'.startswith(held) or len(set(free.split())) != ANSWER_TOKENS:
        sys.exit(f"the texts with and without the schema differ: {held[:100]!r} and {free[:100]!r}")
    figures = {"no_schema": quotation(False)[1]}
    with trial.window_budget(figures, "schema_"):
        figures["schema"] = quotation(True)[1]
    return figures | {"beside_plain": beside(False), "beside_schema": beside(True)}


def penalty(trial: Trial) -> Figures:
    """The share of its speed that decode keeps under a repetition penalty, behind 32 tokens and behind 30,000."""
    figures: Figures = {}
    for name, tokens in (("penalty_short", SHORT_PROMPT_TOKENS), ("penalty_long", PENALTY_PROMPT_TOKENS)):
        # Every run has the same prompt, which is computed once.
        prompt = prompt_to(trial.chain, 500, tokens)
        plain = trial.decode_speed(prompt)
        with trial.window_budget(figures, f"{name}_"):
            figures[name] = trial.decode_speed(prompt, repeat_penalty=1.1) / plain
    return figures


def gaps(trial: Trial) -> Figures:
    """Terrace alone: a window's times when it samples, with and without a presence penalty, and the idle CPU use."""
    figures: Figures = {}
    body = {"prompt": trial.chain[:16], "max_tokens": ANSWER_TOKENS, "temperature": 0.8, "top_p": 0.95}
    for name, presence in (("sampled_", 0), ("penalized_", 0.1)):
        with trial.window_budget(figures, name):
            post_completion(trial.server.url, body | {"presence_penalty": presence}).read()
    time.sleep(0.1)
    return figures | {"idle_percent": idle_percent(trial.server.pid, 1)}


def prose(trial: Trial) -> Figures:
    """For a model with real weights: a prompt of 512 tokens, and 384 of free prose."""
    first = complete(trial.server.url, made_up_prompt(512, trial.run), 4, ignore_eos=True)[1]
    figures = {"prefill": 512 / first}
    with trial.window_budget(figures):
        figures["decode"] = chat_speed(trial.server.url, [PROSE[trial.run]], 384)[0]
    return figures


def bits(trial: Trial) -> Figures:
    """Terrace alone: a digest of top-5 logprobs, which must be the same in all setups of a configuration."""
    prompt = trial.chain[-300:] or STORY
    body = {"prompt": prompt, "max_tokens": 32, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    logprobs = json.load(post_completion(trial.server.url, body))["choices"][0]["logprobs"]["top_logprobs"]
    return {"bits": hashlib.sha256(json.dumps(logprobs).encode()).hexdigest()[:12]}


MEASUREMENTS: dict[str, Callable[[Trial], Figures]] = {
    measure.__name__: measure
    for measure in (prefill, decode, turns, cliff, clients, schema, penalty, context, long, huge, gaps, prose, bits)
}
# These take long, or cannot vary.
ONCE = {"cliff", "long", "huge", "bits"}
TERRACE_ONLY = {"schema", "gaps", "bits"}
