#!/usr/bin/env python3
"""Write the reference models of this folder, and what transformers and llama.cpp's converter make of them."""

import argparse
import json
import string
import sys
import tempfile
from collections.abc import Callable
from copy import deepcopy
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import save_file
from shapes import CHECKPOINTS, COMMON, END_OF_TEXT, END_OF_TURN, REFERENCES, VOCAB
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor
from transformers.modeling_layers import MtpModel

PROMPT_TOKENS, STEPS, TOP, DRAFT_DEPTH = 300, 32, 5, 3
SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
# Rounding must not be able to change a token, an expert or an indexer's blocks.
LEAST_TOKEN_GAP, LEAST_CHOICE_GAP = 0.03, 5e-5
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# All other architectures get `qwen2`, whatever their real models have.
PRE_TOKENIZERS = {"granitemoe": "refact", "qwen35moe": "qwen35", "qwen4exp": "qwen35"}
# A matrix's deviation is its gain over the root of its columns. Large embeddings and a small DeltaNet output keep
# rounding errors from growing.
GAINS = {
    "embed_tokens": 12.0,
    "out_proj": 0.5,
    "lm_head": 3.0,
    "ngram_embedding": 5.0,
    "mlp.gate.": 1.5,
    "input_mix_weight": 3.0,
    "block_inject": 4.0,
    "moe.router": 2.5,
    "moe.experts.down": 3.0,
}
# For gpt-oss: its experts' inputs pass the limits of its SwiGLU, and its many biases do not drown the tokens.
GPT_OSS_GAINS = {"gate_up_proj": 5.0, "down_proj": 0.06, "bias": 0.2, "down_proj_bias": 0.2, "sinks": 8.0}
# What Qwen's checkpoints call the parts of transformers' draft layer.
DRAFT_NAMES = {
    "mtp_block": "layers.0",
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "e_proj": "fc_embedding",
    "h_proj": "fc_hidden",
    "post_norm": "norm",
}


class ChoiceGap(torch.overrides.TorchFunctionMode):
    """Records how near any router's or indexer's choice comes to a tie."""

    smallest = float("inf")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in (torch.topk, Tensor.topk) and (used := result[0].shape[-1]) < args[0].shape[-1]:
            kept, lost = args[0].sort(descending=True).values[..., used - 1 : used + 1].unbind(-1)
            gaps = ((kept - lost) / (kept.abs() + 1e-9)).where(lost.isfinite(), torch.inf)
            self.smallest = min(self.smallest, gaps.min().item())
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


def randomize(module: torch.nn.Module) -> None:
    for name, weight in module.named_parameters():
        if name.endswith("A_log"):
            # Memories from about one token to hundreds.
            weight.uniform_(-5.0, 0.0)
        elif name.endswith("bias"):
            weight.normal_()
        elif weight.ndim == 1:
            # A larger norm on Q sharpens attention.
            weight += 0.3 * torch.randn_like(weight) + ("q_norm" in name)
        else:
            gain = next((gain for part, gain in GAINS.items() if part in name), 1.0)
            weight.normal_(std=gain / weight.shape[-1] ** 0.5)
    for name, buffer in module.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)
        elif name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)


def rebalance(model: Any) -> None:
    """Where an architecture's own constants call for other sizes of weights."""
    for name, weight in model.named_parameters():
        if model.config.model_type == "gpt_oss":
            weight *= GPT_OSS_GAINS.get(name.split(".")[-1], 1.0)
        elif model.config.model_type == "qwen4_moe_text":
            # The mean of the residual's few branches is small.
            weight *= 4.0 if name == "lm_head.weight" else 1.0
        elif model.config.model_type == "gemma4_text":
            # Attention has no scale of its own, and the embeddings and the router's input have one.
            root = model.config.hidden_size**0.5
            weight *= {"q_norm": 0.12, "embed_tokens": 0.5, "proj": root}.get(name.split(".")[-2], 1.0)
            weight *= root / 3 if "post_attention" in name or "post_feedforward_layernorm." in name else 1.0


def make_model(fields: dict[str, Any], printable: Tensor) -> tuple[Any, Any]:
    """The model, and its draft head or None."""
    config = transformers.AutoConfig.for_model(**deepcopy(fields))
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    draft = MtpModel(model, 1).eval() if "num_mtp_layers" in fields else None
    randomize(model)
    rebalance(model)
    if draft:
        randomize(draft.layers)
    if draft and config.model_type.startswith("qwen"):
        # Its norms multiply by 1 + w, yet start with w = 1.
        for weight in draft.layers.parameters():
            weight -= float(weight.ndim == 1)
    model.lm_head.weight[~printable] *= 0.25
    if config.tie_word_embeddings:
        # Otherwise every token would predict itself.
        model.lm_head.weight /= 3
        model.model.norm.weight *= torch.randn(config.hidden_size).sign()
    return model.eval(), draft


def run_model(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """One pass with no cache: the logits, and the hidden states that a draft layer takes."""
    hidden: list[Tensor] = []
    has_branches = hasattr(model.model, "hyper_connection_mixer")
    source = model.model.layers[-1] if has_branches else model.model.norm
    with source.register_forward_hook(lambda _module, _inputs, output: hidden.append(output)):
        return model(ids, use_cache=False).logits, hidden[0]


def run_draft(model: Any, draft: Any, hidden: Tensor, next_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The same for the draft layer, whose own hidden states serve its next proposal."""
    own: list[Tensor] = []
    layer = draft.layers[0]
    source = layer.mtp_block if hasattr(layer, "hyper_connection_mixer") else layer
    positions = torch.arange(1, next_ids.shape[1] + 1)[None]
    if "mrope_section" in model.config.rope_parameters:
        positions = positions[None]
    with source.register_forward_hook(lambda _module, _inputs, output: own.append(output)):
        return model.lm_head(draft.forward_layer(0, hidden, positions, None, input_ids=next_ids)), own[0]


def last_logprobs(model: Any, draft: Any, ids: Tensor) -> dict[str, Any]:
    """At the last positions: the model's, and its draft head's."""
    scores, hidden = run_model(model, ids[:, :-1])
    logits = {"top": scores}
    if draft:
        logits["mtp_top"] = run_draft(model, draft, hidden, ids[:, 1:])[0]
    return {key: rows[0, -STEPS:].log_softmax(-1) for key, rows in logits.items()}


def deeper_proposals(model: Any, draft: Any, ids: Tensor) -> list[list[dict[str, Any]]]:
    """For each of the last positions, the proposals after the first, as far as none hangs on a near tie."""
    all_hidden, chains = run_model(model, ids[:, :-1])[1], []
    for end in range(ids.shape[1] - STEPS, ids.shape[1]):
        hidden, next_ids = all_hidden[:, :end], ids[:, 1 : end + 1]
        chain: list[dict[str, Any]] = []
        while len(chain) < DRAFT_DEPTH:
            with ChoiceGap() as gap:
                logits, own = run_draft(model, draft, hidden, next_ids)
            top = logits[0, -1:].log_softmax(-1).topk(2)
            if gap.smallest < LEAST_CHOICE_GAP or top.values[0, 0] - top.values[0, 1] < LEAST_TOKEN_GAP:
                break
            chain += as_rows(top)
            hidden, next_ids = torch.cat([hidden, own[:, -1:]], 1), torch.cat([next_ids, top.indices[:, :1]], 1)
        chains.append(chain[1:])
    return chains


def as_rows(best: Any) -> list[dict[str, Any]]:
    rows = zip(best.indices.tolist(), best.values.tolist(), strict=True)
    return [{"ids": ids, "logprobs": [round(value, 6) for value in values]} for ids, values in rows]


def make_answers(model: Any, draft: Any, printable: Tensor) -> dict[str, Any]:
    """Draws prompts until the greedy answer is printable and varied, and nothing hangs on a near tie."""
    for _ in range(300):
        prompt = torch.randint(END_OF_TEXT, (1, PROMPT_TOKENS))
        # Only the second of these cuts n-grams.
        prompt[0, -12], prompt[0, -6] = END_OF_TURN, END_OF_TEXT
        mask = torch.ones_like(prompt)
        ids = model.generate(
            prompt, attention_mask=mask, do_sample=False, max_new_tokens=STEPS, pad_token_id=END_OF_TEXT
        )
        tokens = ids[0, PROMPT_TOKENS:]
        with ChoiceGap() as gap:
            logprobs = last_logprobs(model, draft, ids)
        tops = {key: rows.topk(TOP) for key, rows in logprobs.items()}
        best, best_ids = tops["top"]
        clear = gap.smallest >= LEAST_CHOICE_GAP and (best[:, 0] - best[:, 1]).min() >= LEAST_TOKEN_GAP
        varied = len(set(pairwise(tokens.tolist()))) == STEPS - 1
        if clear and varied and printable[tokens].all():
            assert best_ids[:, 0].equal(tokens), "transformers' cached and uncached passes differ"
            rows = {key: as_rows(top) for key, top in tops.items()}
            deeper = {"mtp_deeper": deeper_proposals(model, draft, ids)} if draft else {}
            return {"prompt": prompt[0].tolist(), "tokens": tokens.tolist(), **rows, **deeper}
    raise SystemExit("every prompt loops or meets a near tie: try another seed")


def save(model: Any, folder: Path, **options: Any) -> None:
    model.save_pretrained(folder, **options)
    make_tokenizer().save_pretrained(folder)


def glm_draft_tensors(key: str, weight: Tensor, layer: int) -> dict[str, Tensor]:
    """GLM's checkpoints have the draft layer as one more layer, with each expert's matrices apart."""
    name = f"model.layers.{layer}." + key.removeprefix("mtp_block.").replace("post_norm", "shared_head.norm")
    stem, _, last = name.rpartition(".")
    if not stem.endswith("mlp.experts"):
        return {name: weight}
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    return {
        f"{stem}.{expert}.{part}.weight": matrix.clone()
        for expert, matrices in enumerate(weight)
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True)
    }


def save_draft(config: Any, draft: Any, folder: Path) -> None:
    tensors: dict[str, Tensor] = {}
    for key, weight in draft.layers[0].state_dict().items():
        part, rest = key.split(".", 1)
        if config.model_type.startswith("glm"):
            tensors |= glm_draft_tensors(key, weight, config.num_hidden_layers)
        else:
            tensors[f"mtp.{DRAFT_NAMES.get(part, part)}.{rest}"] = weight
    save_file(tensors, folder / "model-mtp.safetensors")


def convert(model: Any, draft: Any, architecture: str, file_type: str, path: Path) -> None:
    import conversion
    import gguf

    class_name = type(model).__name__.replace("Qwen4Moe", "Qwen4Exp")
    converter = conversion.get_model_class(class_name)
    with (
        tempfile.TemporaryDirectory() as scratch,
        # The converter knows pre-tokenizers by a hash, and some families' tokens, that only real vocabularies have.
        patch.object(converter, "get_vocab_base_pre", return_value=PRE_TOKENIZERS.get(architecture, "qwen2")),
        patch.object(converter, "set_vocab", converter._set_vocab_gpt2),
        patch.object(converter, "no_mtp", draft is None),
    ):
        save(model, folder := Path(scratch, "tiny"))
        if draft:
            save_draft(model.config, draft, folder)
        # It gives an indexer only to layers that have the name that transformers replaces on loading.
        config = json.loads((folder / "config.json").read_text().replace("indexed_attention", "full_attention"))
        fields = converter.load_hparams(folder, False) | config | {"architectures": [class_name]}
        converter(
            folder, gguf.LlamaFileType[file_type], path, hparams=fields, model_name=f"tiny-{architecture}"
        ).write()


def write_reference(name: str, seed: int, printable: Tensor, out: Path) -> None:
    torch.manual_seed(seed)
    architecture = name.removesuffix("-reshaped").removesuffix("-35b")
    model, draft = make_model(COMMON | REFERENCES[name], printable)
    answers = make_answers(model, draft, printable)
    about = {"arch": architecture, "seed": seed, "transformers": transformers.__version__}
    text = make_tokenizer().decode(answers["tokens"])
    (out / f"{name}.json").write_text(json.dumps(about | {"text": text} | answers) + "\n")
    convert(model, draft, architecture, "ALL_F32", out / f"{name}.gguf")


def write_checkpoints(architecture: str, seed: int, printable: Tensor, out: Path) -> None:
    torch.manual_seed(seed)
    fields = COMMON | REFERENCES[architecture] | CHECKPOINTS[architecture]
    model = make_model(fields, printable)[0].to(torch.bfloat16)
    save(model, out / f"{architecture}-published", max_shard_size="100KB")
    save(model, out / f"{architecture}-fused", save_original_format=False)
    convert(model, None, architecture, "MOSTLY_Q8_0", out / f"{architecture}-Q8_0.gguf")


def prepare(source: Path) -> Tensor:
    """Sets torch and llama.cpp's converter up. Returns whether each token is printable."""
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    tokenizer = make_tokenizer()
    texts = [tokenizer.decode([token], skip_special_tokens=True) for token in range(VOCAB)]
    return torch.tensor([text != "" and text.isascii() and text.isprintable() for text in texts])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("--only", nargs="+", choices=REFERENCES, default=list(REFERENCES))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    printable = prepare(arguments.source)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for name in arguments.only:
        write_reference(name, arguments.seed, printable, arguments.out)
        if name in CHECKPOINTS:
            write_checkpoints(name, arguments.seed, printable, arguments.out / "checkpoints")


if __name__ == "__main__":
    main()
