#!/usr/bin/env python3
"""Write the reference models of this folder, and what transformers and llama.cpp's converter make of them."""

import argparse
import json
import string
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

PROMPT_TOKENS, STEPS, TOP, VOCAB = 300, 32, 5, 512
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, END_OF_TURN = VOCAB - 3, VOCAB - 1
# Rounding must not be able to change a token or an expert.
LEAST_TOKEN_GAP, LEAST_EXPERT_GAP = 0.03, 5e-5
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
COMMON: dict[str, Any] = {
    "vocab_size": VOCAB,
    "eos_token_id": END_OF_TEXT,
    "bos_token_id": END_OF_TEXT,
    "rope_parameters": {"rope_type": "default", "rope_theta": 50000.0},
    "max_position_embeddings": 4096,
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "granitemoe": {
        "model_type": "granitemoe",
        "num_local_experts": 12,
        "num_experts_per_tok": 3,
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
}
PRE_TOKENIZERS = {"granitemoe": "refact", "qwen3moe": "qwen2"}
# The checkpoints test conversion alone, so they are as small as shapes allow.
SMALLEST = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "num_experts_per_tok": 2}
SMALLEST_OF = {
    "granitemoe": {"num_local_experts": 3, "intermediate_size": 32},
    "qwen3moe": {"num_experts": 3, "moe_intermediate_size": 32, "head_dim": 32, "num_key_value_heads": 1},
}
# A matrix's deviation is its gain over the root of its columns. Large embeddings keep rounding errors from growing.
GAINS = {"embed_tokens": 12.0, "lm_head": 3.0, "mlp.gate.": 1.5, "moe.router": 2.5, "moe.experts.down": 3.0}


class ExpertGap(torch.overrides.TorchFunctionMode):
    """Records how near any router's choice comes to a tie."""

    smallest = float("inf")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk) and (used := result[0].shape[-1]) < args[0].shape[-1]:
            kept, lost = args[0].sort(descending=True).values[..., used - 1 : used + 1].unbind(-1)
            self.smallest = min(self.smallest, ((kept - lost) / (kept.abs() + 1e-9)).min().item())
        return result


def make_tokenizer() -> Any:
    """The 256 bytes, then made-up syllables, then the special tokens."""
    vowels = "aeiou"
    consonants = [letter for letter in string.ascii_lowercase if letter not in vowels]
    merges = [("Ġ", letter) for letter in string.ascii_lowercase]
    merges += [(space + consonant, vowel) for space in ("Ġ", "") for consonant in consonants for vowel in vowels]
    merges += [(vowel, consonant) for consonant in "nrst" for vowel in vowels]
    merges = merges[: END_OF_TEXT - 256]
    tokens = sorted(ByteLevel.alphabet()) + [left + right for left, right in merges] + SPECIALS
    return transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens)},
        merges=merges,
        eos_token=SPECIALS[2],
        extra_special_tokens=SPECIALS[1:2],
        chat_template=CHATML,
    )


def make_model(fields: dict[str, Any], printable: Tensor) -> Any:
    config = transformers.AutoConfig.for_model(**fields)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    for name, weight in model.named_parameters():
        if weight.ndim == 1:
            # A larger norm on Q sharpens attention.
            weight += 0.3 * torch.randn_like(weight) + ("q_norm" in name)
        else:
            gain = next((gain for part, gain in GAINS.items() if part in name), 1.0)
            weight.normal_(std=gain / weight.shape[-1] ** 0.5)
    model.lm_head.weight[~printable] *= 0.25
    if config.tie_word_embeddings:
        # Otherwise every token would predict itself.
        model.lm_head.weight /= 3
        model.model.norm.weight *= torch.randn(config.hidden_size).sign()
    return model.eval()


def make_answers(model: Any, printable: Tensor) -> dict[str, Any]:
    """Draws prompts until the greedy answer is printable and varied, and nothing hangs on a near tie."""
    for _ in range(300):
        prompt = torch.randint(END_OF_TEXT, (1, PROMPT_TOKENS))
        prompt[0, -12], prompt[0, -6] = END_OF_TURN, END_OF_TEXT
        mask = torch.ones_like(prompt)
        ids = model.generate(
            prompt, attention_mask=mask, do_sample=False, max_new_tokens=STEPS, pad_token_id=END_OF_TEXT
        )
        tokens = ids[0, PROMPT_TOKENS:]
        with ExpertGap() as gap:
            logits = model(ids[:, :-1], use_cache=False).logits
        best, best_ids = logits[0, -STEPS:].log_softmax(-1).topk(TOP)
        clear = gap.smallest >= LEAST_EXPERT_GAP and (best[:, 0] - best[:, 1]).min() >= LEAST_TOKEN_GAP
        varied = len(set(pairwise(tokens.tolist()))) == STEPS - 1
        if clear and varied and printable[tokens].all():
            assert best_ids[:, 0].equal(tokens), "transformers' cached and uncached passes differ"
            rows = zip(best_ids.tolist(), best.tolist(), strict=True)
            top = [{"ids": row, "logprobs": [round(value, 6) for value in values]} for row, values in rows]
            return {"prompt": prompt[0].tolist(), "tokens": tokens.tolist(), "top": top}
    raise SystemExit("every prompt loops or meets a near tie: try another seed")


def save(model: Any, folder: Path, **options: Any) -> None:
    model.save_pretrained(folder, **options)
    make_tokenizer().save_pretrained(folder)


def convert(model: Any, architecture: str, file_type: str, path: Path) -> None:
    import conversion
    import gguf

    converter = conversion.get_model_class(type(model).__name__)
    # The converter knows pre-tokenizers by a hash that only real vocabularies have.
    named = patch.object(converter, "get_vocab_base_pre", return_value=PRE_TOKENIZERS[architecture])
    with tempfile.TemporaryDirectory() as scratch, named:
        save(model, folder := Path(scratch, "tiny"))
        converter(folder, gguf.LlamaFileType[file_type], path, model_name=f"tiny-{architecture}").write()


def write_reference(architecture: str, seed: int, printable: Tensor, out: Path) -> None:
    torch.manual_seed(seed)
    model = make_model(COMMON | CONFIGS[architecture], printable)
    answers = make_answers(model, printable)
    about = {"arch": architecture, "seed": seed, "transformers": transformers.__version__}
    text = make_tokenizer().decode(answers["tokens"])
    (out / f"{architecture}.json").write_text(json.dumps(about | {"text": text} | answers) + "\n")
    convert(model, architecture, "ALL_F32", out / f"{architecture}.gguf")


def write_checkpoints(architecture: str, seed: int, printable: Tensor, out: Path) -> None:
    torch.manual_seed(seed)
    fields = COMMON | CONFIGS[architecture] | SMALLEST | SMALLEST_OF[architecture]
    model = make_model(fields, printable).to(torch.bfloat16)
    save(model, out / f"{architecture}-published", max_shard_size="100KB")
    save(model, out / f"{architecture}-fused", save_original_format=False)
    convert(model, architecture, "MOSTLY_Q8_0", out / f"{architecture}-Q8_0.gguf")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    sys.path[:0] = [str(arguments.source), str(arguments.source / "gguf-py")]
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)

    tokenizer = make_tokenizer()
    texts = [tokenizer.decode([token], skip_special_tokens=True) for token in range(VOCAB)]
    printable = torch.tensor([text != "" and text.isascii() and text.isprintable() for text in texts])
    arguments.out.mkdir(parents=True, exist_ok=True)
    for architecture in CONFIGS:
        write_reference(architecture, arguments.seed, printable, arguments.out)
        write_checkpoints(architecture, arguments.seed, printable, arguments.out / "checkpoints")


if __name__ == "__main__":
    main()
