#!/usr/bin/env python3
"""Write three layers of Qwen3-30B-A3B's shape in a Q4_K_M mix, whose logits depend on every tensor.

The embedding and each layer's outputs have a magnitude near 1, so an error anywhere reaches the logits. The file has
1.1 GB and is the same on every machine.
"""

import argparse
from pathlib import Path

import numpy as np
from made_up import MadeUpFile, random_blocks, unit_deviation
from qwen3_30b import EXPERTS, FFN, HEAD, HEADS, HIDDEN, KV_HEADS, import_gguf, start_file

VOCABULARY, VOCAB = Path(__file__).parent.parent / "data/qwen3moe.gguf", 512
# Each layer's type for V and the down matrices.
FINER_TYPES = ["Q6_K", "Q4_K", "Q5_K"]


class WideModel:
    def __init__(self, file: MadeUpFile) -> None:
        self.file, self.gguf, self.random = file, file.gguf, file.random

    def add_matrix(self, name: str, type_name: str, *shape: int, gain: float = 1.0) -> None:
        scale = gain / shape[-1] ** 0.5 / unit_deviation(self.gguf, self.random, type_name)
        blocks = random_blocks(self.gguf, self.random, type_name, int(np.prod(shape)) // 256, scale)
        self.file.add(f"{name}.weight", type_name, shape, lambda: iter([blocks]))

    def add_floats(self, name: str, mean: float, deviation: float, *shape: int) -> None:
        self.file.add_values(f"{name}.weight", self.random.normal(mean, deviation, shape))

    def add_layer(self, prefix: str, finer: str) -> None:
        self.add_floats(prefix + "attn_norm", 1.0, 0.2, HIDDEN)
        self.add_floats(prefix + "attn_q_norm", 2.0, 0.2, HEAD)
        self.add_floats(prefix + "attn_k_norm", 1.0, 0.2, HEAD)
        self.add_matrix(prefix + "attn_q", "Q4_K", HEADS * HEAD, HIDDEN)
        self.add_matrix(prefix + "attn_k", "Q4_K", KV_HEADS * HEAD, HIDDEN)
        self.add_matrix(prefix + "attn_v", finer, KV_HEADS * HEAD, HIDDEN)
        self.add_matrix(prefix + "attn_output", "Q4_K", HIDDEN, HEADS * HEAD, gain=2.0)
        self.add_floats(prefix + "ffn_norm", 1.0, 0.2, HIDDEN)
        self.add_floats(prefix + "ffn_gate_inp", 0.0, 2.0 / HIDDEN**0.5, EXPERTS, HIDDEN)
        self.add_matrix(prefix + "ffn_gate_exps", "Q4_K", EXPERTS, FFN, HIDDEN)
        self.add_matrix(prefix + "ffn_up_exps", "Q4_K", EXPERTS, FFN, HIDDEN)
        self.add_matrix(prefix + "ffn_down_exps", finer, EXPERTS, HIDDEN, FFN, gain=2.0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source, or just its gguf-py")
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    gguf = import_gguf(arguments.source)

    model = WideModel(start_file(gguf, arguments.out, len(FINER_TYPES), VOCABULARY))
    model.add_matrix("token_embd", "Q4_K", VOCAB, HIDDEN, gain=HIDDEN**0.5)
    for layer, finer in enumerate(FINER_TYPES):
        model.add_layer(f"blk.{layer}.", finer)
    model.add_floats("output_norm", 1.0, 0.2, HIDDEN)
    model.add_matrix("output", "Q6_K", VOCAB, HIDDEN, gain=3.0)
    model.file.write()


if __name__ == "__main__":
    main()
