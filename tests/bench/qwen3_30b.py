"""Qwen3-30B-A3B's shape, for the models with made-up weights."""

import sys
from pathlib import Path
from typing import Any

from made_up import MadeUpFile
from vocabulary import copy_tokenizer

HIDDEN, EXPERTS, USED, FFN, HEADS, KV_HEADS, HEAD = 2048, 128, 8, 768, 32, 4, 128


def import_gguf(source: Path) -> Any:
    """The `gguf` package in llama.cpp's source."""
    sys.path.insert(0, str(source / "gguf-py"))
    import gguf

    return gguf


def start_file(gguf: Any, path: Path, layers: int, vocabulary: Path) -> MadeUpFile:
    """A file with all the metadata, and the tokenizer of the GGUF file `vocabulary`."""
    file = MadeUpFile(gguf, str(path), "qwen3moe", seed=1)
    copy_tokenizer(file, vocabulary)
    out = file.header
    out.add_block_count(layers)
    out.add_context_length(32768)
    out.add_embedding_length(HIDDEN)
    out.add_feed_forward_length(6144)
    out.add_expert_feed_forward_length(FFN)
    out.add_expert_count(EXPERTS)
    out.add_expert_used_count(USED)
    out.add_head_count(HEADS)
    out.add_head_count_kv(KV_HEADS)
    out.add_key_length(HEAD)
    out.add_value_length(HEAD)
    out.add_rope_freq_base(1e6)
    out.add_layer_norm_rms_eps(1e-6)
    return file
