"""The shapes and tensor types of Qwen's models with DeltaNet, and their layers with made-up weights."""

from dataclasses import dataclass

import numpy as np
from layers import Layers
from made_up import MadeUpFile

KV_HEADS, HEAD, ROTARY, INTERVAL = 2, 256, 64, 4
KEY_HEADS, SMALL_HEAD, TAPS = 16, 128, 4
BRANCHES, RANK, INDEXER_HEADS, BLOCK_TOKENS = 4, 320, 4, 4
NGRAM_LAYER, NGRAM_HEADS = 1, 16


@dataclass(frozen=True)
class Shape:
    architecture: str
    layers: int
    hidden: int
    heads: int
    value_heads: int
    experts: int
    used: int
    ffn: int
    trunk_type: str
    # Layers take these by turns.
    gate_types: tuple[str, ...]
    down_types: tuple[str, ...]
    indexer_head: int = 128
    indexer_tokens: int = 2048
    # The n-gram table's rows for each head. The real table has 20 million.
    ngram_rows: int = 1_000_000

    @property
    def has_branches(self) -> bool:
        return self.architecture == "qwen4exp"


FLASH_GATES = ("IQ3_S", "IQ2_S", "IQ2_XXS", "IQ3_XXS", "IQ2_XS")
FLASH_DOWNS = ("Q2_0", "IQ4_NL", "Q2_0", "IQ4_NL", "Q2_0")
SHAPES = {
    "qwen3.6": Shape("qwen35moe", 40, 2048, 16, 32, 256, 8, 512, "Q8_0", ("Q4_K",), ("Q5_K",)),
    "flash-next": Shape("qwen4exp", 48, 2560, 24, 48, 512, 10, 640, "Q6_K", FLASH_GATES, FLASH_DOWNS),
    "qwen4-35b": Shape("qwen4exp", 40, 2048, 16, 32, 256, 8, 512, "Q8_0", ("Q4_K",), ("Q5_K",), indexer_head=256),
    "qwen3-next": Shape("qwen3next", 48, 2048, 16, 32, 512, 10, 512, "Q8_0", ("Q4_K",), ("Q6_K", "Q4_K")),
}


class Hybrid(Layers):
    def __init__(self, file: MadeUpFile, shape: Shape, lively: bool) -> None:
        super().__init__(file, shape.trunk_type, lively)
        self.shape = shape
        self.width = BRANCHES * shape.hidden

    def is_recurrent(self, layer: int) -> bool:
        return layer < self.shape.layers and (layer + 1) % INTERVAL != 0

    def add_metadata(self, draft_layers: int) -> None:
        shape, blocks = self.shape, self.shape.layers + draft_layers
        self.add_keys(
            {
                "block_count": blocks,
                "nextn_predict_layers": draft_layers,
                "context_length": 262144,
                "embedding_length": shape.hidden,
                "expert_count": shape.experts,
                "expert_used_count": shape.used,
                "expert_feed_forward_length": shape.ffn,
                "expert_shared_feed_forward_length": shape.ffn,
                "full_attention_interval": INTERVAL,
                "attention.head_count": shape.heads,
                "attention.head_count_kv": KV_HEADS,
                "attention.key_length": HEAD,
                "attention.value_length": HEAD,
                "attention.layer_norm_rms_epsilon": 1e-6,
                "rope.freq_base": 1e7,
                "rope.dimension_count": ROTARY,
                "ssm.conv_kernel": TAPS,
                "ssm.state_size": SMALL_HEAD,
                "ssm.group_count": KEY_HEADS,
                "ssm.time_step_rank": shape.value_heads,
                "ssm.inner_size": shape.value_heads * SMALL_HEAD,
            }
        )
        if shape.architecture != "qwen3next":
            self.add_keys({"rope.dimension_sections": [11, 11, 10, 0]})
        if shape.has_branches:
            self.add_keys(
                {
                    "hyper_connection.count": BRANCHES,
                    "hyper_connection.low_rank": RANK,
                    "attention.indexer.head_count": INDEXER_HEADS,
                    "attention.indexer.key_length": shape.indexer_head,
                    "attention.indexer.top_k": shape.indexer_tokens,
                    "attention.compress_ratios": [BLOCK_TOKENS * (not self.is_recurrent(n)) for n in range(blocks)],
                }
            )

    def add_pre_norm(self, norm: str, hyper: str, gain: float = 1.0, injects: bool = True) -> None:
        """Adds a block's pre-norm, or its hyper-connection, whose norm is doubled since its gates halve the input."""
        if not self.shape.has_branches:
            self.add_norm(norm, self.shape.hidden, gain)
            return
        self.add_norm(f"{hyper}_norm", self.width, 2.0 * gain)
        self.add_matrix(f"{hyper}_up", self.width, RANK, gain=2.0)
        down, rows = ("down_inject", RANK + BRANCHES) if injects else ("down", RANK)
        self.add_matrix(f"{hyper}_{down}", rows, self.width, gain=2.0)

    def add_layer(self, layer: int) -> None:
        prefix = f"blk.{layer}."
        if self.shape.has_branches and layer == NGRAM_LAYER:
            self.add_ngrams(prefix)
        self.add_pre_norm(prefix + "attn_norm", prefix + "hc_attn")
        (self.add_delta_net if self.is_recurrent(layer) else self.add_attention)(prefix)
        self.add_pre_norm(prefix + "post_attention_norm", prefix + "hc_ffn")
        self.add_experts(prefix, layer)

    def add_delta_net(self, prefix: str) -> None:
        hidden, heads = self.shape.hidden, self.shape.value_heads
        channels, values = (2 * KEY_HEADS + heads) * SMALL_HEAD, heads * SMALL_HEAD
        # As llama.cpp's converter writes each architecture.
        if self.shape.has_branches:
            inputs = {"attn_qkv_gate": channels + values, "ssm_beta_alpha": 2 * heads}
        elif self.shape.architecture == "qwen3next":
            inputs = {"attn_qkv": channels, "attn_gate": values, "ssm_ba": 2 * heads}
        else:
            inputs = {"attn_qkv": channels, "attn_gate": values, "ssm_beta": heads, "ssm_alpha": heads}
        for name, rows in inputs.items():
            self.add_matrix(prefix + name, rows, hidden)
        self.add_floats(prefix + "ssm_conv1d.weight", 0.0, TAPS**-0.5, channels, TAPS)
        # Decay rates with which a head remembers from about one token to hundreds.
        self.file.add_values(prefix + "ssm_a", -np.geomspace(0.007, 1.0, heads).round(4))
        self.add_floats(prefix + "ssm_dt.bias", 0.0, 1.0, heads)
        self.add_norm(prefix + "ssm_norm", SMALL_HEAD)
        self.add_matrix(prefix + "ssm_out", hidden, values)

    def add_attention(self, prefix: str) -> None:
        hidden, heads = self.shape.hidden, self.shape.heads
        self.add_matrix(prefix + "attn_q", 2 * heads * HEAD, hidden)
        self.add_matrix(prefix + "attn_k", KV_HEADS * HEAD, hidden)
        self.add_matrix(prefix + "attn_v", KV_HEADS * HEAD, hidden)
        self.add_norm(prefix + "attn_q_norm", HEAD, 1.0 + self.lively)
        self.add_norm(prefix + "attn_k_norm", HEAD)
        self.add_matrix(prefix + "attn_output", hidden, heads * HEAD, gain=2.0)
        if self.shape.has_branches:
            for part, count in (("q", INDEXER_HEADS), ("k", 1)):
                self.add_matrix(f"{prefix}indexer.{part}_proj", count * self.shape.indexer_head, hidden)
                self.add_norm(f"{prefix}indexer.{part}_norm", self.shape.indexer_head)

    def add_experts(self, prefix: str, layer: int) -> None:
        shape, hidden, ffn = self.shape, self.shape.hidden, self.shape.ffn
        gate, down = (types[layer % len(types)] for types in (shape.gate_types, shape.down_types))
        self.add_router(prefix, shape.experts, hidden)
        self.add_floats(prefix + "ffn_gate_inp_shexp.weight", 0.0, hidden**-0.5, hidden)
        for part in ("gate", "up"):
            self.add_matrix(f"{prefix}ffn_{part}_exps", shape.experts, ffn, hidden, type_name=gate)
            self.add_matrix(f"{prefix}ffn_{part}_shexp", ffn, hidden)
        self.add_matrix(prefix + "ffn_down_exps", shape.experts, hidden, ffn, type_name=down, gain=2.0)
        self.add_matrix(prefix + "ffn_down_shexp", hidden, ffn)

    def add_ngrams(self, prefix: str) -> None:
        hidden, sizes = self.shape.hidden, [self.shape.ngram_rows + 2 * head + 1 for head in range(NGRAM_HEADS)]
        self.add_keys(
            {
                "ple.layers": [NGRAM_LAYER],
                "ple.ngram_size": 3,
                "ple.heads_per_ngram": NGRAM_HEADS // 2,
                "ple.conv_kernel": TAPS,
                "ple.eos_token_id": 0,
                "embedding_length_per_layer_input": hidden // NGRAM_HEADS,
            }
        )
        hashes = {
            "ple.layer_multipliers": (self.file.random.integers(1 << 43, 1 << 45, 3) | 1).tolist(),
            "ple.head_offsets": [sum(sizes[:head]) for head in range(NGRAM_HEADS)],
            "ple.head_vocab_sizes": sizes,
        }
        self.add_keys(hashes, "UINT64")
        self.file.add_random("per_layer_token_embd.weight", "IQ4_NL", (sum(sizes), hidden // NGRAM_HEADS), 1.0)
        self.add_matrix(prefix + "ple_key", self.width, hidden)
        self.add_matrix(prefix + "ple_value", hidden, hidden)
        for part in ("key", "query", "conv"):
            self.add_norm(f"{prefix}ple_norm_{part}", self.width)
        self.add_floats(prefix + "ple_conv1d.weight", 0.0, TAPS**-0.5, self.width, TAPS)
