#!/usr/bin/env python3
"""Write Qwen3.6-35B-A3B, Qwen3.8-Flash-Next, Qwen4-35B-A3B or Qwen3-Next with made-up weights.

At full size it measures speed, as the yardstick does: greedy decoding walks the chain in OUT.chain, with the same
drift in its embeddings. OUT.mtp gets a draft layer whose proposals, at each depth, are right about 70% of the time.

With --wide it measures accuracy: four layers at the real widths, with 32 experts and an indexer that keeps 256 tokens,
whose logits depend on every tensor. That file is the same on every machine.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from chain import EMBEDDING_SIZE, HEAD_SIZE, OWN_SHARE, drifting_embeddings, write_chain
from hybrids import SHAPES, Hybrid, Shape
from layers import Layers
from made_up import MadeUpFile
from make_wide_model import VOCAB as WIDE_VOCAB
from make_wide_model import VOCABULARY as WIDE_VOCABULARY
from qwen3_30b import import_gguf
from vocabulary import copy_tokenizer, read_list

VOCAB, END_OF_TEXT = 248320, 151643
SPECIALS = ["<|endoftext|>", "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
# The right word's logit in the draft head, in standard deviations of the other words' logits. The best of those lies
# near 4.1, so the right word wins 70% of the time.
DRAFT_LEAD = 4.65


def add_tokenizer(file: MadeUpFile, vocabulary: Path, vocab: int) -> list[str]:
    """Adds Qwen2's tokenizer, so that the chain is the yardstick's, padded to `vocab` tokens."""
    tokens, kinds = read_list(vocabulary, "tokens")[:END_OF_TEXT], file.gguf.TokenType
    padding = [f"[PAD{token}]" for token in range(END_OF_TEXT + len(SPECIALS), vocab)]
    file.header.add_tokenizer_model("gpt2")
    file.header.add_tokenizer_pre("qwen2")
    file.header.add_token_list([*tokens, *SPECIALS, *padding])
    file.header.add_token_types(
        [kinds.NORMAL] * len(tokens) + [kinds.CONTROL] * len(SPECIALS) + [kinds.UNUSED] * len(padding)
    )
    file.header.add_token_merges(read_list(vocabulary, "merges"))
    file.header.add_bos_token_id(END_OF_TEXT)
    file.header.add_eos_token_id(END_OF_TEXT)
    return tokens


def add_chain(file: MadeUpFile, shape: tuple[int, int], chain: list[int], embedding_scale: float = 1.0) -> None:
    """Each word's embedding has a part of its own, which the head maps to the next word."""
    (vocab, hidden), size = shape, EMBEDDING_SIZE / embedding_scale
    random = np.random.default_rng(2)
    own = random.standard_normal((len(chain), hidden), np.float32)
    others = size * random.standard_normal((256, hidden), np.float32)

    def add_table(name: str, words: np.ndarray, values: np.ndarray, others: np.ndarray) -> None:
        filler, places = file.q8_0(others), np.full(vocab, -1)
        places[words] = np.arange(len(words))

        def rows(tokens: np.ndarray) -> np.ndarray:
            piece = filler[tokens % len(filler)]
            if (in_chain := places[tokens] >= 0).any():
                piece[in_chain] = file.q8_0(values[places[tokens[in_chain]]])
            return piece

        file.add_table(name, shape, rows)

    add_table("token_embd.weight", np.array(chain), size * drifting_embeddings(random, own), others)
    add_table("output.weight", np.roll(chain, -1), HEAD_SIZE * own, 0 * others)


def add_layers(model: Hybrid) -> None:
    model.add_metadata(draft_layers=0)
    for layer in range(model.shape.layers):
        model.add_layer(layer)
    model.add_pre_norm("output_norm", "output_hc", injects=False)


def write_full(gguf: Any, shape: Shape, vocabulary: Path, out: Path) -> None:
    file = MadeUpFile(gguf, str(out), shape.architecture, seed=1)
    add_chain(file, (VOCAB, shape.hidden), write_chain(add_tokenizer(file, vocabulary, VOCAB), out))
    add_layers(Hybrid(file, shape, lively=False))
    file.write()


def write_draft(gguf: Any, shape: Shape, out: str) -> None:
    """Writes a draft layer that passes the next token's embedding on, plus noise projected from the hidden state."""
    file, hidden = MadeUpFile(gguf, out, shape.architecture, seed=3), shape.hidden
    model, prefix = Hybrid(file, shape, lively=False), f"blk.{shape.layers}.nextn."
    model.add_metadata(draft_layers=1)
    model.add_layer(shape.layers)
    model.add_norm(prefix + "enorm", hidden)
    model.add_norm(prefix + "hnorm", model.width if shape.has_branches else hidden)
    share = DRAFT_LEAD / (OWN_SHARE * hidden**0.5)
    noise = ((1 - share**2) / hidden) ** 0.5 * file.random.standard_normal((hidden, hidden), np.float32)
    join = EMBEDDING_SIZE * np.hstack([share * np.eye(hidden, dtype=np.float32), noise])
    file.add_values(prefix + "eh_proj.weight", join, "Q8_0")
    # At this gain, the head is calibrated: the probability that it gives a draft is the chance that the draft is right.
    gain = DRAFT_LEAD / (HEAD_SIZE * hidden**0.5)
    model.add_pre_norm(prefix + "shared_head_norm", prefix + "hc_head", gain, injects=False)
    file.write()


def add_wide_ends(model: Layers, hidden: int, add_between: Callable[[], None], embedding_scale: float = 1.0) -> None:
    """Adds a small tokenizer, and random embeddings and a random head around the layers."""
    copy_tokenizer(model.file, WIDE_VOCABULARY)
    model.add_matrix("token_embd", WIDE_VOCAB, hidden, gain=hidden**0.5 / embedding_scale)
    add_between()
    model.add_matrix("output", WIDE_VOCAB, hidden, gain=3.0)


def write_wide(gguf: Any, shape: Shape, out: Path) -> None:
    file = MadeUpFile(gguf, str(out), shape.architecture, seed=1)
    model = Hybrid(file, replace(shape, layers=4, experts=32, indexer_tokens=256, ngram_rows=10_000), lively=True)
    add_wide_ends(model, shape.hidden, lambda: add_layers(model))
    file.write()


def argument_parser(description: str | None, models: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("source", type=Path, help="llama.cpp's source, or just its gguf-py and Qwen2 vocabulary")
    parser.add_argument("model", choices=models)
    parser.add_argument("out", type=Path)
    parser.add_argument("--wide", action="store_true")
    parser.add_argument("--layers", type=int)
    return parser


def main() -> None:
    parser = argument_parser(__doc__, list(SHAPES))
    parser.add_argument("--ngram-rows", type=int, default=Shape.ngram_rows, help="for each of the table's 16 heads")
    arguments = parser.parse_args()
    gguf, shape = import_gguf(arguments.source), SHAPES[arguments.model]
    if arguments.wide:
        write_wide(gguf, shape, arguments.out)
        return
    shape = replace(shape, layers=arguments.layers or shape.layers, ngram_rows=arguments.ngram_rows)
    write_full(gguf, shape, arguments.source / "models/ggml-vocab-qwen2.gguf", arguments.out)
    write_draft(gguf, shape, f"{arguments.out}.mtp")


if __name__ == "__main__":
    main()
