"""Random quantized weights, and a GGUF file that is filled with them at the speed of the disk."""

import math
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

# The byte offset of a block's f16 scales, and their ratios, chosen so that a minimum centres the weights on zero.
# Other types have one scale, at offset 0.
SCALES = {"Q4_K": (0, [1.0, 7.5]), "Q5_K": (0, [1.0, 15.5]), "Q6_K": (208, [1.0])}
POOL_BYTES = 8 << 20
WRITERS, ROWS_AT_ONCE = 12, 1024

# Gives a tensor's bytes, piece by piece.
Source = Callable[[], Iterator[np.ndarray]]


def random_blocks(gguf: Any, random: np.random.Generator, type_name: str, count: int, scale: float) -> np.ndarray:
    """Blocks of random bytes, whose scales are near `scale` and of either sign."""
    block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][1]
    blocks = random.integers(0, 256, (count, block_bytes), dtype=np.uint8)
    scales = scale * random.uniform(0.5, 1.5, count) * random.choice([-1, 1], count)
    if type_name == "MXFP4":
        # Its scale is a power of two, in one byte.
        blocks[:, 0] = 128 + np.log2(np.abs(scales)).round()
        return blocks
    at, ratios = SCALES.get(type_name, (0, [1.0]))
    blocks[:, at : at + 2 * len(ratios)] = np.outer(scales, ratios).astype(np.float16).view(np.uint8)
    return blocks


def unit_deviation(gguf: Any, random: np.random.Generator, type_name: str) -> int:
    """The weights' standard deviation at a scale near 1, rounded so that summation order cannot change a file."""
    sample = random_blocks(gguf, random, type_name, 256, 1.0)
    return round(float(gguf.dequantize(sample, gguf.GGMLQuantizationType[type_name]).std(dtype=float)))


class MadeUpFile:
    """Tensors are announced one by one, then generated and written in parallel by `write`."""

    def __init__(self, gguf: Any, path: str, architecture: str, seed: int) -> None:
        self.gguf, self.path = gguf, path
        self.header = gguf.GGUFWriter(path, architecture)
        self.random = np.random.default_rng(seed)
        self.pools: dict[tuple[str, float], np.ndarray] = {}
        self.tensors: list[tuple[int, Source]] = []
        self.data_bytes = 0

    def add(self, name: str, type_name: str, shape: tuple[int, ...], source: Source) -> None:
        self.tensors.append((self.announce(name, type_name, shape), source))

    def announce(self, name: str, type_name: str, shape: tuple[int, ...]) -> int:
        """Returns the tensor's offset in the data."""
        kind, offset = self.gguf.GGMLQuantizationType[type_name], self.data_bytes
        block_values, block_bytes = self.gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block_values * block_bytes
        self.header.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
        self.data_bytes += self.header.ggml_pad(size, self.header.data_alignment)
        return offset

    def add_table(self, name: str, shape: tuple[int, int], rows: Callable[[np.ndarray], np.ndarray]) -> None:
        """Adds a large Q8_0 matrix, whose parts are made in parallel. `rows` gives the bytes of the rows it names."""
        offset, row_bytes = self.announce(name, "Q8_0", shape), self.q8_0(np.zeros((1, shape[1]), np.float32)).size

        def part(first: int) -> Iterator[np.ndarray]:
            yield rows(np.arange(first, min(first + ROWS_AT_ONCE, shape[0])))

        for first in range(0, shape[0], ROWS_AT_ONCE):
            self.tensors.append((offset + first * row_bytes, partial(part, first)))

    def q8_0(self, rows: np.ndarray) -> np.ndarray:
        """As `gguf.quantize`, whose steps of 16 rows are too short for threads to run side by side."""
        kind = self.gguf.quants.Q8_0
        return np.asarray(kind.quantize_blocks(rows.reshape(-1, kind.block_size))).reshape(len(rows), -1)

    def add_values(self, name: str, values: np.ndarray, type_name: str = "F32") -> None:
        kind = self.gguf.GGMLQuantizationType[type_name]
        self.add(name, type_name, values.shape, lambda: iter([self.gguf.quantize(values.astype(np.float32), kind)]))

    def add_random(self, name: str, type_name: str, shape: tuple[int, ...], deviation: float) -> None:
        """Adds a tensor made of slices of a pool of random blocks, each from a random start."""
        pool = self.pool(type_name, deviation)
        blocks = math.prod(shape) // self.gguf.GGML_QUANT_SIZES[self.gguf.GGMLQuantizationType[type_name]][0]
        stretch = len(pool) // 2
        starts = self.random.integers(stretch, size=-(-blocks // stretch))
        pieces = [pool[start:][: min(stretch, blocks - index * stretch)] for index, start in enumerate(starts)]
        self.add(name, type_name, shape, lambda: iter(pieces))

    def pool(self, type_name: str, deviation: float) -> np.ndarray:
        if (type_name, deviation) not in self.pools:
            count = POOL_BYTES // self.gguf.GGML_QUANT_SIZES[self.gguf.GGMLQuantizationType[type_name]][1]
            scale = deviation / unit_deviation(self.gguf, self.random, type_name)
            self.pools[type_name, deviation] = random_blocks(self.gguf, self.random, type_name, count, scale)
        return self.pools[type_name, deviation]

    def write(self) -> None:
        self.header.write_header_to_file()
        self.header.write_kv_data_to_file()
        self.header.write_ti_data_to_file()
        self.header.close()
        data_start = self.header.ggml_pad(os.path.getsize(self.path), self.header.data_alignment)
        os.truncate(self.path, data_start + self.data_bytes)

        def write_tensor(tensor: tuple[int, Source]) -> None:
            offset, source = tensor
            with open(self.path, "r+b") as out:
                out.seek(data_start + offset)
                out.writelines(piece.data for piece in source())

        with ThreadPoolExecutor(WRITERS) as writers:
            list(writers.map(write_tensor, self.tensors))
