"""The shapes of the reference models, under transformers' names."""

from typing import Any

VOCAB = 512
END_OF_TEXT, END_OF_TURN = VOCAB - 3, VOCAB - 1
ROPE = {"rope_type": "default", "rope_theta": 50000.0}
COMMON: dict[str, Any] = {
    "vocab_size": VOCAB,
    "eos_token_id": END_OF_TEXT,
    "bos_token_id": END_OF_TEXT,
    "rope_parameters": ROPE,
    "max_position_embeddings": 4096,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
}


def hybrid(attention: str, periods: int, interval: int, head_size: int, rotary: int) -> dict[str, Any]:
    """Each period is DeltaNet layers and then one of attention. A draft layer follows them all."""
    sections = [len(range(axis, rotary // 2, 3)) for axis in range(3)]
    rotation = {"partial_rotary_factor": rotary / head_size}
    return rotation | {
        "num_hidden_layers": periods * interval,
        "full_attention_interval": interval,
        "layer_types": (["linear_attention"] * (interval - 1) + [attention]) * periods,
        "mtp_layer_types": [attention],
        "num_mtp_layers": 1,
        "mtp_num_hidden_layers": 1,
        "head_dim": head_size,
        "rope_parameters": ROPE | rotation | {"mrope_interleaved": True, "mrope_section": sections},
        "num_experts": 8,
        "moe_intermediate_size": 32,
    }


def delta_net(key_heads: int, value_heads: int, head_size: int, taps: int = 4) -> dict[str, Any]:
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": head_size,
        "linear_value_head_dim": head_size,
        "linear_conv_kernel_dim": taps,
    }


def indexer(heads: int, head_size: int, block_tokens: int, blocks: int) -> dict[str, Any]:
    return {
        "indexer_n_heads": heads,
        "indexer_kv_heads": 1,
        "indexer_head_dim": head_size,
        "indexer_compress_ratio": block_tokens,
        "indexer_budget": blocks * block_tokens,
    }


QWEN35MOE = {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
QWEN4EXP = {
    "model_type": "qwen4_exp_text",
    "shared_expert_intermediate_size": 32,
    "output_gate_type": "sigmoid",
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 2,
}
NARROW = {"hidden_size": 64, "num_key_value_heads": 1, "num_experts": 5, "num_experts_per_tok": 2}
# A name starts with its architecture.
REFERENCES: dict[str, dict[str, Any]] = {
    "granitemoe": {
        "model_type": "granitemoe",
        "num_local_experts": 12,
        "intermediate_size": 64,
        "tie_word_embeddings": True,
        "embedding_multiplier": 2.0,
        "residual_multiplier": 0.7,
        "attention_multiplier": 0.35,
        "logits_scaling": 1.5,
    },
    "qwen3moe": {
        "model_type": "qwen3_moe",
        "head_dim": 64,
        "num_experts": 12,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
    "qwen35moe": {
        **QWEN35MOE,
        **hybrid("full_attention", periods=2, interval=3, head_size=64, rotary=16),
        **delta_net(key_heads=2, value_heads=6, head_size=32),
        "hidden_size": 96,
    },
    "qwen35moe-reshaped": {
        **QWEN35MOE,
        **hybrid("full_attention", periods=1, interval=2, head_size=128, rotary=64),
        **delta_net(key_heads=1, value_heads=2, head_size=128, taps=3),
        **NARROW,
        "num_attention_heads": 2,
    },
    "qwen4exp": {
        **QWEN4EXP,
        **hybrid("indexed_attention", periods=2, interval=2, head_size=32, rotary=16),
        **delta_net(key_heads=2, value_heads=4, head_size=32),
        **indexer(heads=8, head_size=32, block_tokens=4, blocks=8),
        "hc_count": 4,
        "hc_lowrank": 32,
        "ple_layer_ids": [3],
        "ngram_size": 3,
    },
    "qwen4exp-reshaped": {
        **QWEN4EXP,
        **hybrid("indexed_attention", periods=1, interval=2, head_size=64, rotary=16),
        **delta_net(key_heads=1, value_heads=3, head_size=64, taps=5),
        **indexer(heads=6, head_size=64, block_tokens=8, blocks=17),
        **NARROW,
        "num_attention_heads": 3,
        "hc_count": 3,
        "hc_lowrank": 32,
        "ple_layer_ids": [1],
        "ngram_size": 4,
        "ple_embed_dim": 96,
        "ple_conv_kernel_size": 3,
    },
}
# The checkpoints test conversion alone, so they are as small as shapes allow.
SMALLEST = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_experts_per_tok": 2}
CHECKPOINTS = {
    "granitemoe": SMALLEST | {"num_local_experts": 3, "intermediate_size": 32},
    "qwen3moe": SMALLEST | {"num_experts": 3, "moe_intermediate_size": 32, "head_dim": 32, "num_key_value_heads": 1},
}
