#!/usr/bin/env python3
"""Write the yardstick model: Qwen3-30B-A3B's shape and bytes, with made-up weights.

Greedy decoding walks a fixed chain of words that does not repeat for 20,000 tokens, so any correct engine prints the
same text and prompt lookup gains nothing. Embeddings drift along the chain, which gives routing the locality of real
models. The chain goes to OUT.chain. The model measures speed only: its text hardly depends on its layers.

So the yardstick's routing follows from the embedding alone, and a layer's picks can be forecast from the layer before
almost without fail. With --shifting, each layer changes the residual about as much as a trained one does.
"""

import argparse
from pathlib import Path

import numpy as np
from chain import EMBEDDING_SIZE, HEAD_SIZE, drifting_embeddings, write_chain
from made_up import MadeUpFile
from qwen3_30b import EXPERTS, FFN, HEAD, HEADS, HIDDEN, KV_HEADS, import_gguf, start_file
from vocabulary import read_list

VOCAB = 151936
SPARE_BLOCKS = 4096
# The scale of a Q4_K block and that of its minima, which give the weights a mean of zero, and those weights' deviation.
SCALES, DEVIATION = np.array([1e-4, 7.5e-4]), 0.026


class Yardstick:
    """Figures are comparable only on the same weights, so the constants and the order of RNG calls are fixed."""

    HEAD_NORM = 1.0

    def __init__(self, file: MadeUpFile) -> None:
        self.file, self.random = file, file.random
        self.blocks = self.random.integers(0, 256, (EXPERTS * FFN * HIDDEN // 256 + SPARE_BLOCKS, 144), dtype=np.uint8)
        self.blocks[:, :4] = SCALES.astype(np.float16).view(np.uint8)

    def noise(self, *shape: int) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32)

    def random_matrix(self, *shape: int) -> np.ndarray:
        """Q4_K blocks, in the shape of the matrix with a last axis for a block's bytes."""
        blocks = self.blocks[self.random.integers(SPARE_BLOCKS) :][: np.prod(shape) // 256]
        return blocks.reshape(*shape[:-1], shape[-1] // 256, -1)

    def add_matrix(self, name: str, blocks: np.ndarray) -> None:
        self.file.add(f"{name}.weight", "Q4_K", (*blocks.shape[:-2], 256 * blocks.shape[-2]), lambda: iter([blocks]))

    def add_chain(self, chain: list[int]) -> None:
        """Each word's embedding has a part of its own, which the head maps to the next word."""
        own, q8_0 = self.noise(len(chain), HIDDEN), self.file.q8_0
        embedding, head = self.noise(VOCAB, HIDDEN), np.zeros((VOCAB, HIDDEN), np.float32)
        embedding[chain] = drifting_embeddings(self.random, own)
        head[np.roll(chain, -1)] = HEAD_SIZE * own
        self.file.add_table("token_embd.weight", (VOCAB, HIDDEN), lambda rows: q8_0(EMBEDDING_SIZE * embedding[rows]))
        self.file.add_table("output.weight", (VOCAB, HIDDEN), lambda rows: q8_0(head[rows]))

    def output_norm(self, layers: int) -> np.ndarray:
        return np.ones(HIDDEN)

    def attention(self, layer: int) -> dict[str, np.ndarray]:
        rows = {"q": HEADS * HEAD, "k": KV_HEADS * HEAD, "v": KV_HEADS * HEAD}
        matrices = {part: self.random_matrix(count, HIDDEN) for part, count in rows.items()}
        return matrices | {"output": self.random_matrix(HIDDEN, HEADS * HEAD)}

    def add_layers(self, layers: int) -> None:
        self.file.add_values("output_norm.weight", self.output_norm(layers))
        for layer in range(layers):
            prefix = f"blk.{layer}."
            for name in ("attn", "ffn"):
                self.file.add_values(f"{prefix}{name}_norm.weight", np.ones(HIDDEN))
            for name in ("attn_q", "attn_k"):
                self.file.add_values(f"{prefix}{name}_norm.weight", np.full(HEAD, self.HEAD_NORM))
            for part, blocks in self.attention(layer).items():
                self.add_matrix(f"{prefix}attn_{part}", blocks)
            self.file.add_values(prefix + "ffn_gate_inp.weight", 0.02 * self.noise(EXPERTS, HIDDEN))
            for part, shape in (("gate", (FFN, HIDDEN)), ("up", (FFN, HIDDEN)), ("down", (HIDDEN, FFN))):
                self.add_matrix(f"{prefix}ffn_{part}_exps", self.random_matrix(EXPERTS, *shape))


class Shifting(Yardstick):
    """Each token attends to itself, so attention adds a random linear map of the residual to it.

    A linear map keeps the drift along the chain, and with it the routing's locality. It writes only the second half of
    the residual, and the head reads only the first, so the chain holds at any depth.
    """

    HEAD_NORM = 2.0
    # What a layer adds to the residual's variance. The next layer's router then finds 80 to 85% of its picks.
    GROWTH = 0.045

    def output_norm(self, layers: int) -> np.ndarray:
        return np.repeat([2 * (1 + self.GROWTH) ** (layers / 2), 0], HIDDEN // 2)

    def attention(self, layer: int) -> dict[str, np.ndarray]:
        matrices = super().attention(layer)
        queries = matrices["k"].reshape(KV_HEADS, -1).repeat(HEADS // KV_HEADS, axis=0).reshape(matrices["q"].shape)
        wanted = EMBEDDING_SIZE * (2 * self.GROWTH * (1 + self.GROWTH) ** layer) ** 0.5
        gain = wanted / (DEVIATION**2 * (HIDDEN * HEADS * HEAD) ** 0.5)
        output = matrices["output"].copy()
        output[HIDDEN // 2 :, :, :4] = (gain * SCALES).astype(np.float16).view(np.uint8)
        return matrices | {"q": queries, "output": output}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source, or just its gguf-py and Qwen2 vocabulary")
    parser.add_argument("out", type=Path)
    parser.add_argument("layers", type=int, nargs="?", default=48)
    parser.add_argument("--shifting", action="store_true")
    arguments = parser.parse_args()
    gguf = import_gguf(arguments.source)
    vocabulary = arguments.source / "models/ggml-vocab-qwen2.gguf"

    file = start_file(gguf, arguments.out, arguments.layers, vocabulary)
    model = (Shifting if arguments.shifting else Yardstick)(file)
    model.add_chain(write_chain(read_list(vocabulary, "tokens"), arguments.out))
    model.add_layers(arguments.layers)
    file.write()


if __name__ == "__main__":
    main()
