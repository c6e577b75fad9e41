"""Reads a tokenizer from a GGUF file. The `gguf` package takes many seconds over a large one."""

import io
import struct
from functools import cache
from pathlib import Path
from typing import Any

from made_up import MadeUpFile

# By GGUF's number for the type.
FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
UINT32, STRING, ARRAY, UINT64 = 4, 8, 9, 10
KEY_COUNT_OFFSET = 16


@cache
def read_metadata(path: Path) -> dict[str, tuple[Any, list[int]]]:
    """Each key's value, with its type and an array's type of items."""
    data = io.BytesIO(path.read_bytes()[KEY_COUNT_OFFSET:])

    def read(kind: int) -> Any:
        if kind == STRING:
            return data.read(read(UINT64)).decode()
        return struct.unpack(f"<{FORMATS[kind]}", data.read(struct.calcsize(FORMATS[kind])))[0]

    metadata = {}
    for _ in range(read(UINT64)):
        key, kind = read(STRING), read(UINT32)
        if kind == ARRAY:
            item = read(UINT32)
            metadata[key] = [read(item) for _ in range(read(UINT64))], [kind, item]
        else:
            metadata[key] = read(kind), [kind]
    return metadata


def read_list(path: Path, name: str) -> list[str]:
    """The tokenizer's `tokens` or `merges`."""
    return list(read_metadata(path)[f"tokenizer.ggml.{name}"][0])


def copy_tokenizer(file: MadeUpFile, path: Path) -> None:
    for key, (value, kinds) in read_metadata(path).items():
        if key.startswith("tokenizer."):
            file.header.add_key_value(key, value, *map(file.gguf.GGUFValueType, kinds))
