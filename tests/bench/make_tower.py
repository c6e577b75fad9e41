#!/usr/bin/env python3
"""Write the vision tower of the Qwen models with made-up weights: an mmproj file of 0.9 GB, in F16."""

import argparse
import math
from pathlib import Path
from typing import Any

import numpy as np
from hybrids import SHAPES
from layers import Layers
from made_up import MadeUpFile
from qwen3_30b import import_gguf

LAYERS, WIDTH, HEADS, FFN, PATCH, TABLE_SIDE = 27, 1152, 16, 4304, 16, 48
POOL_VALUES = 1 << 22


class Tower(Layers):
    def __init__(self, file: MadeUpFile) -> None:
        super().__init__(file, "F16", lively=True)
        self.pools: dict[int, np.ndarray] = {}

    def add_halves(self, name: str, *dims: int) -> None:
        """A matrix that keeps its input's magnitude, in pieces of a pool of random numbers."""
        cols, count, stretch = math.prod(dims[1:]), math.prod(dims), POOL_VALUES // 2
        if cols not in self.pools:
            self.pools[cols] = (self.file.random.standard_normal(POOL_VALUES, np.float32) / cols**0.5).astype(
                np.float16
            )
        starts = {done: self.file.random.integers(stretch) for done in range(0, count, stretch)}
        pieces = [self.pools[cols][start:][: min(stretch, count - done)] for done, start in starts.items()]
        self.file.add(name, "F16", dims, lambda: iter(pieces))

    def add_linear(self, stem: str, *dims: int) -> None:
        self.add_halves(f"{stem}.weight", *dims)
        self.add_floats(f"{stem}.bias", 0.0, 0.1, dims[0])

    def add_layer_norm(self, stem: str) -> None:
        self.add_norm(stem, WIDTH)
        self.add_floats(f"{stem}.bias", 0.0, 0.1, WIDTH)


def write_tower(gguf: Any, out: Path, hidden: int, layers: int = LAYERS) -> None:
    tower = Tower(MadeUpFile(gguf, str(out), "clip", seed=4))
    tower.add_keys({"has_vision_encoder": True, "projector_type": "qwen3vl_merger", "use_gelu": True})
    keys = {
        "block_count": layers,
        "embedding_length": WIDTH,
        "feed_forward_length": FFN,
        "projection_dim": hidden,
        "attention.head_count": HEADS,
        "attention.layer_norm_epsilon": 1e-6,
        "patch_size": PATCH,
        "image_size": PATCH * TABLE_SIDE,
        "spatial_merge_size": 2,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    tower.add_keys({f"vision.{key}": value for key, value in keys.items()}, "FLOAT32")
    tower.add_linear("v.patch_embd", WIDTH, 3, PATCH, PATCH)
    tower.add_halves("v.patch_embd.weight.1", WIDTH, 3, PATCH, PATCH)
    tower.add_floats("v.position_embd.weight", 0.0, 0.5, TABLE_SIDE**2, WIDTH)
    matrices = {
        "attn_qkv": (3 * WIDTH, WIDTH),
        "attn_out": (WIDTH, WIDTH),
        "ffn_up": (FFN, WIDTH),
        "ffn_down": (WIDTH, FFN),
    }
    for layer in range(layers):
        for norm in ("ln1", "ln2"):
            tower.add_layer_norm(f"v.blk.{layer}.{norm}")
        for name, dims in matrices.items():
            tower.add_linear(f"v.blk.{layer}.{name}", *dims)
    tower.add_layer_norm("v.post_ln")
    tower.add_linear("mm.0", 4 * WIDTH, 4 * WIDTH)
    tower.add_linear("mm.2", hidden, 4 * WIDTH)
    tower.file.write()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source, or just its gguf-py")
    parser.add_argument("model", choices=list(SHAPES), help="the model that it is for")
    parser.add_argument("out", type=Path, help="a name with mmproj in it, beside the model, serves --vision")
    arguments = parser.parse_args()
    write_tower(import_gguf(arguments.source), arguments.out, SHAPES[arguments.model].hidden)


if __name__ == "__main__":
    main()
