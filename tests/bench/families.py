"""The shapes and tensor types of the models of other publishers than Qwen, and their layers."""

from abc import ABC, abstractmethod

import numpy as np
from layers import Layers
from made_up import MadeUpFile

SIGMOID = 2


class Family(Layers, ABC):
    """A lively model has one layer of each kind and few experts. Otherwise it has the real numbers."""

    architecture: str
    hidden: int
    vocab: int
    layers: int
    heads: int
    experts: int
    used: int
    ffn: int
    # What the model multiplies its embeddings by.
    embedding_scale = 1.0

    def __init__(self, file: MadeUpFile, lively: bool) -> None:
        super().__init__(file, "Q8_0", lively)
        if lively:
            self.layers, self.experts = 2, 2 * self.used

    def add_all(self) -> None:
        self.add_keys(
            {
                "block_count": self.layers,
                "context_length": 131072,
                "embedding_length": self.hidden,
                "expert_count": self.experts,
                "expert_used_count": self.used,
                "expert_feed_forward_length": self.ffn,
                "attention.head_count": self.heads,
                "attention.layer_norm_rms_epsilon": 1e-6,
            }
        )
        self.add_own_metadata()
        for layer in range(self.layers):
            self.add_layer(f"blk.{layer}.", layer)
        self.add_norm("output_norm", self.hidden)

    @abstractmethod
    def add_own_metadata(self) -> None: ...

    @abstractmethod
    def add_layer(self, prefix: str, layer: int) -> None: ...

    def add_mlp(self, prefix: str, suffix: str, *counts: int, width: int, types: tuple[str, str] = ("", "")) -> None:
        """`counts` has the number of experts, for a stack of them. `types` are those of gate and up, and of down."""
        for part in ("gate", "up"):
            self.add_matrix(f"{prefix}ffn_{part}{suffix}", *counts, width, self.hidden, type_name=types[0])
        self.add_matrix(f"{prefix}ffn_down{suffix}", *counts, self.hidden, width, type_name=types[1])

    def add_heads(self, prefix: str, kv_heads: int, head: int, biased: tuple[str, ...] = (), gain: float = 1.0) -> None:
        """Adds attention's four matrices, of which the parts in `biased` have a bias, and Q and the output a gain."""
        hidden, queries, keys = self.hidden, self.heads * head, kv_heads * head
        shapes = {"q": (queries, hidden), "k": (keys, hidden), "v": (keys, hidden), "output": (hidden, queries)}
        for part, (rows, columns) in shapes.items():
            self.add_matrix(f"{prefix}attn_{part}", rows, columns, gain=gain if part in ("q", "output") else 1.0)
            if part in biased:
                self.add_floats(f"{prefix}attn_{part}.bias", 0.0, 0.2, rows)

    def add_head_keys(self, kv_heads: int, head: int) -> None:
        sizes = {"head_count_kv": kv_heads, "key_length": head, "value_length": head}
        self.add_keys({f"attention.{key}": size for key, size in sizes.items()})

    def add_sigmoid_keys(self, dense_layers: int, dense_width: int, shared: int, scale: float = 1.0) -> None:
        self.add_keys(
            {
                "feed_forward_length": dense_width,
                "leading_dense_block_count": dense_layers,
                "expert_shared_count": shared,
                "expert_gating_func": SIGMOID,
                "expert_weights_norm": True,
                "expert_weights_scale": scale,
            }
        )

    def add_sigmoid_experts(self, prefix: str, down_type: str, shared: int, has_bias: bool = True) -> None:
        self.add_router(prefix, self.experts, self.hidden)
        if has_bias:
            self.add_floats(prefix + "exp_probs_b.bias", 0.0, 0.05 * self.lively, self.experts)
        self.add_mlp(prefix, "_exps", self.experts, width=self.ffn, types=("Q4_K", down_type))
        if shared:
            self.add_mlp(prefix, "_shexp", width=shared * self.ffn)


class GptOss(Family):
    architecture, hidden, vocab, layers, heads, experts, used, ffn = "gpt-oss", 2880, 201088, 24, 64, 32, 4, 2880
    KV_HEADS, HEAD = 8, 64

    def add_own_metadata(self) -> None:
        self.add_head_keys(self.KV_HEADS, self.HEAD)
        self.add_keys(
            {
                "feed_forward_length": self.ffn,
                "attention.sliding_window": 128,
                "rope.freq_base": 150000.0,
                "rope.scaling.type": "yarn",
                "rope.scaling.factor": 32.0,
                "rope.scaling.original_context_length": 4096,
            }
        )

    def add_layer(self, prefix: str, layer: int) -> None:
        hidden = self.hidden
        self.add_norm(prefix + "attn_norm", hidden)
        self.add_norm(prefix + "post_attention_norm", hidden)
        self.add_heads(prefix, self.KV_HEADS, self.HEAD, biased=("q", "k", "v", "output"))
        self.add_floats(prefix + "attn_sinks.weight", 2.0, 2.0, self.heads)
        self.add_router(prefix, self.experts, hidden)
        self.add_floats(prefix + "ffn_gate_inp.bias", 0.0, 0.2 * self.lively, self.experts)
        self.add_mlp(prefix, "_exps", self.experts, width=self.ffn, types=("MXFP4", "MXFP4"))
        for part, rows in (("gate", self.ffn), ("up", self.ffn), ("down", hidden)):
            self.add_floats(f"{prefix}ffn_{part}_exps.bias", 0.0, 0.2, self.experts, rows)


class Gemma4(Family):
    architecture, hidden, vocab, layers, heads, experts, used, ffn = "gemma4", 2816, 262144, 30, 16, 128, 8, 704
    embedding_scale = hidden**0.5
    DENSE = 2112
    # The KV heads and their size.
    SLIDING, FULL = (8, 256), (2, 512)

    def slides(self, layer: int) -> bool:
        return (layer + 1) % min(6, self.layers) != 0

    def add_own_metadata(self) -> None:
        slides = [self.slides(layer) for layer in range(self.layers)]
        self.add_keys({"attention.sliding_window_pattern": slides}, "BOOL")
        self.add_keys(
            {
                "feed_forward_length": self.DENSE,
                "embedding_length_per_layer_input": 0,
                "final_logit_softcapping": 30.0,
                "attention.head_count_kv": [(self.SLIDING if sliding else self.FULL)[0] for sliding in slides],
                # Shorter than the text that accuracy is measured on.
                "attention.sliding_window": 256 if self.lively else 1024,
                "rope.freq_base": 1e6,
                "rope.freq_base_swa": 1e4,
            }
        )
        for suffix, (_, size) in (("_swa", self.SLIDING), ("", self.FULL)):
            keys = ("attention.key_length", "attention.value_length", "rope.dimension_count")
            self.add_keys({key + suffix: size for key in keys})
        pairs = self.FULL[1] // 2
        self.file.add_values("rope_freqs.weight", np.where(np.arange(pairs) < pairs // 4, 1.0, 1e30))

    def add_layer(self, prefix: str, layer: int) -> None:
        hidden, (kv_heads, head) = self.hidden, self.SLIDING if self.slides(layer) else self.FULL
        after = ("post_attention_norm", "post_ffw_norm", "post_ffw_norm_1", "post_ffw_norm_2")
        for name in ("attn_norm", "ffn_norm", "pre_ffw_norm_2", *after):
            self.add_norm(prefix + name, hidden)
        self.add_matrix(prefix + "attn_q", self.heads * head, hidden)
        for part in "kv" if self.slides(layer) else "k":
            self.add_matrix(f"{prefix}attn_{part}", kv_heads * head, hidden)
        # Attention has no scale of its own.
        self.add_floats(prefix + "attn_q_norm.weight", 2 / head**0.5, 0.2 * self.lively / head**0.5, head)
        self.add_norm(prefix + "attn_k_norm", head)
        self.add_matrix(prefix + "attn_output", hidden, self.heads * head)
        self.add_mlp(prefix, "", width=self.DENSE)
        self.add_router(prefix, self.experts, hidden)
        self.add_floats(prefix + "ffn_gate_inp.scale", hidden**0.5, 10.0 * self.lively, hidden)
        self.add_matrix(prefix + "ffn_gate_up_exps", self.experts, 2 * self.ffn, hidden, type_name="Q4_K")
        self.add_matrix(prefix + "ffn_down_exps", self.experts, hidden, self.ffn, type_name="Q5_0")
        self.add_floats(prefix + "ffn_down_exps.scale", 1.0, 0.2 * self.lively, self.experts)
        self.add_norm(prefix + "layer_output_scale", 1)


class GlmFlash(Family):
    architecture, hidden, vocab, layers, heads, experts, used, ffn = "deepseek2", 2048, 154880, 47, 20, 64, 4, 1536
    DENSE, QUERY_LATENT, LATENT, ROTARY, HEAD = 10240, 768, 512, 64, 256

    def add_own_metadata(self) -> None:
        self.add_sigmoid_keys(1, self.DENSE, shared=1, scale=1.8)
        self.add_keys(
            {
                "attention.head_count_kv": 1,
                "attention.q_lora_rank": self.QUERY_LATENT,
                "attention.kv_lora_rank": self.LATENT,
                "attention.key_length": self.LATENT + self.ROTARY,
                "attention.value_length": self.LATENT,
                "attention.key_length_mla": self.HEAD,
                "attention.value_length_mla": self.HEAD,
                "rope.dimension_count": self.ROTARY,
                "rope.freq_base": 1e6,
            }
        )

    def add_layer(self, prefix: str, layer: int) -> None:
        hidden, heads, unrotated = self.hidden, self.heads, self.HEAD - self.ROTARY
        sizes = {"attn": hidden, "ffn": hidden, "attn_q_a": self.QUERY_LATENT, "attn_kv_a": self.LATENT}
        for name, size in sizes.items():
            self.add_norm(f"{prefix}{name}_norm", size)
        self.add_matrix(prefix + "attn_q_a", self.QUERY_LATENT, hidden)
        self.add_matrix(prefix + "attn_q_b", heads * self.HEAD, self.QUERY_LATENT, gain=2.0)
        self.add_matrix(prefix + "attn_kv_a_mqa", self.LATENT + self.ROTARY, hidden)
        self.add_matrix(prefix + "attn_k_b", heads, self.LATENT, unrotated, gain=(unrotated / self.LATENT) ** 0.5)
        self.add_matrix(prefix + "attn_v_b", heads, self.HEAD, self.LATENT)
        self.add_matrix(prefix + "attn_output", hidden, heads * self.HEAD, gain=2.0)
        if layer == 0:
            self.add_mlp(prefix, "", width=self.DENSE)
        else:
            self.add_sigmoid_experts(prefix, ("Q4_K", "Q6_K")[layer % 2], shared=1)


class GlmAir(Family):
    architecture, hidden, vocab, layers, heads, experts, used, ffn = "glm4moe", 4096, 151680, 46, 96, 128, 8, 1408
    DENSE, KV_HEADS, HEAD = 10944, 8, 128

    def add_own_metadata(self) -> None:
        self.add_head_keys(self.KV_HEADS, self.HEAD)
        self.add_sigmoid_keys(1, self.DENSE, shared=1)
        self.add_keys({"rope.dimension_count": self.HEAD // 2, "rope.freq_base": 1e6})

    def add_layer(self, prefix: str, layer: int) -> None:
        for name in ("attn_norm", "post_attention_norm"):
            self.add_norm(prefix + name, self.hidden)
        self.add_heads(prefix, self.KV_HEADS, self.HEAD, biased=("q", "k", "v"), gain=2.0)
        if layer == 0:
            self.add_mlp(prefix, "", width=self.DENSE)
        else:
            self.add_sigmoid_experts(prefix, "Q5_0", shared=1)


class MiniMax(Family):
    architecture, hidden, vocab, layers, heads, experts, used, ffn = "minimax-m2", 3072, 200064, 62, 48, 256, 8, 1536
    KV_HEADS, HEAD = 8, 128

    def add_own_metadata(self) -> None:
        self.add_head_keys(self.KV_HEADS, self.HEAD)
        self.add_keys({"feed_forward_length": self.ffn, "expert_gating_func": SIGMOID})
        self.add_keys({"rope.dimension_count": self.HEAD // 2, "rope.freq_base": 5e6})

    def add_layer(self, prefix: str, layer: int) -> None:
        for name in ("attn_norm", "ffn_norm"):
            self.add_norm(prefix + name, self.hidden)
        self.add_heads(prefix, self.KV_HEADS, self.HEAD, gain=2.0)
        self.add_norm(prefix + "attn_q_norm", self.heads * self.HEAD, 1.0 + self.lively)
        self.add_norm(prefix + "attn_k_norm", self.KV_HEADS * self.HEAD)
        self.add_sigmoid_experts(prefix, ("Q4_K", "Q6_K")[layer % 2], shared=0)


class Flint(Family):
    architecture, hidden, vocab, layers, heads, experts, used, ffn = "flint", 2048, 151680, 49, 32, 256, 6, 512
    DENSE, KV_HEADS, HEAD, SHARED = 6144, 4, 128, 2

    @property
    def dense_layers(self) -> int:
        return 1 if self.lively else 2

    def add_own_metadata(self) -> None:
        slides = [layer % 4 != 0 for layer in range(self.layers)]
        self.add_head_keys(self.KV_HEADS, self.HEAD)
        self.add_sigmoid_keys(self.dense_layers, self.DENSE, self.SHARED)
        self.add_keys({"attention.sliding_window_pattern": slides, "attention.rope_pattern": slides}, "BOOL")
        self.add_keys({"attention.sliding_window": 513, "rope.freq_base": 1e4})
        self.add_keys({"expert_shared_feed_forward_length": self.SHARED * self.ffn})

    def add_layer(self, prefix: str, layer: int) -> None:
        for name in ("attn_norm", "ffn_norm"):
            self.add_norm(prefix + name, self.hidden)
        self.add_heads(prefix, self.KV_HEADS, self.HEAD, gain=2.0)
        self.add_norm(prefix + "attn_q_norm", self.HEAD, 1.0 + self.lively)
        self.add_norm(prefix + "attn_k_norm", self.HEAD)
        self.add_floats(prefix + "attn_sinks.weight", 2.0, 2.0, self.heads)
        if layer < self.dense_layers:
            self.add_mlp(prefix, "", width=self.DENSE)
        else:
            self.add_sigmoid_experts(prefix, "Q6_K", self.SHARED, has_bias=False)


FAMILIES: dict[str, type[Family]] = {
    "gpt-oss-20b": GptOss,
    "gemma4": Gemma4,
    "glm-4.7-flash": GlmFlash,
    "glm-4.5-air": GlmAir,
    "minimax-m2": MiniMax,
    "flint": Flint,
}
