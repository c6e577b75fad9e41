#!/usr/bin/env python3
"""Write pictures/: a tiny vision tower, pictures, and what transformers answers about them with two of the models."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import make_references as text
import numpy as np
import torch
import transformers
from PIL import Image
from shapes import COMMON, END_OF_TEXT, REFERENCES
from torch import Tensor

MODELS = ["qwen35moe-reshaped", "qwen4exp-reshaped"]
STEPS, MOST_TOKENS = 12, 100
# The tests give these ids, the last of the ordinary tokens, the spellings of a picture's markers.
START, PAD, END = range(END_OF_TEXT - 3, END_OF_TEXT)
TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "num_heads": 2,
    "intermediate_size": 40,
    "out_hidden_size": 64,
    "num_position_embeddings": 49,
    "patch_size": 8,
}
# By name: the width and the height. They are rounded to whole tokens, enlarged, and scaled down.
PICTURES = {"square.png": (150, 125), "square-other.png": (150, 125), "wide.png": (41, 20), "tall.png": (130, 350)}
QUESTIONS = [["square.png", None], [None, "wide.png", "tall.png", None, "square.png", None]]


def make_picture(size: tuple[int, int], random: np.random.Generator) -> Image.Image:
    """Coloured rectangles, whose sharp edges try the resizing, and which make a small file."""
    pixels = np.full((size[1], size[0], 3), 128, np.uint8)
    for _ in range(40):
        x, y = (random.integers(side) for side in size)
        pixels[y : y + random.integers(size[1] // 2), x : x + random.integers(size[0] // 2)] = random.integers(
            0, 256, 3
        )
    return Image.fromarray(pixels)


def with_tower(language: Any, tower: Any) -> Any:
    """The model that reads pictures. Without a tower, it gets a new one."""
    kind = language.config.model_type.removesuffix("_text")
    markers = {"vision_start_token_id": START, "image_token_id": PAD, "vision_end_token_id": END}
    config = transformers.AutoConfig.for_model(kind, text_config=language.config, vision_config=TOWER, **markers)
    model = transformers.AutoModelForImageTextToText.from_config(
        config, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    model.model.language_model, model.lm_head = language.model, language.lm_head
    if tower:
        model.model.visual.load_state_dict(tower.state_dict())
    else:
        text.randomize(model.model.visual)
        model.model.visual.patch_embed.proj.weight /= 4
        model.model.visual.pos_embed.weight *= 4
        for name, weight in model.model.visual.named_parameters():
            weight *= 0.3 if name.endswith("bias") else 1.0
    return model.eval()


def write_towers(model: Any, processor: Any, out: Path) -> None:
    import conversion
    import gguf

    converter = conversion.get_model_class(type(model).__name__, mmproj=True)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        processor.save_pretrained(folder)
        for name, kind in [("F32", "ALL_F32"), ("F16", "MOSTLY_F16")]:
            tower = converter(Path(folder), gguf.LlamaFileType[kind], out / f"mmproj-{name}.gguf", model_name="tiny")
            tower.gguf_writer.add_vision_min_pixels(processor.size.shortest_edge)
            tower.write()


def random_words() -> str:
    letters = ["bcdfghklmn", "aeiou", "bcdfghklmn", "aeiou"]
    return " ".join("".join(kind[int(torch.randint(len(kind), ()))] for kind in letters) for _ in range(6))


def answer(model: Any, processor: Any, parts: list[str], out: Path) -> dict[str, Any] | None:
    """None if anything hangs on a near tie."""
    tokenizer = text.make_tokenizer()
    inputs = processor([Image.open(out / part) for part in parts if part in PICTURES], return_tensors="pt")
    sizes = iter(inputs["image_grid_thw"].prod(-1) // 4)
    prompt: list[int] = []
    waiting = "<|im_start|>user\n"
    for part in parts:
        if part in PICTURES:
            prompt += [*tokenizer.encode(waiting), START, *[PAD] * next(sizes), END]
        waiting = "" if part in PICTURES else waiting + part
    prompt += tokenizer.encode(waiting + "<|im_end|>\n<|im_start|>assistant\n")
    ids = torch.tensor([prompt])
    rows: list[Any] = []
    with text.ChoiceGap() as gap:
        for _ in range(STEPS):
            logits: Tensor = model(ids, mm_token_type_ids=(ids == PAD).int(), use_cache=False, **inputs).logits
            top = logits[0, -1:].log_softmax(-1).topk(text.TOP)
            is_tie = top.values[0, 0] - top.values[0, 1] < text.LEAST_TOKEN_GAP or gap.smallest < text.LEAST_CHOICE_GAP
            piece = tokenizer.decode(top.indices[0, :1])
            if is_tie or top.indices[0, 0] >= START or not (piece.isascii() and piece.isprintable()):
                return None
            ids, rows = torch.cat([ids, top.indices[:, :1]], 1), [*rows, *text.as_rows(top)]
    tokens = ids[0, len(prompt) :].tolist()
    return {"parts": parts, "prompt": prompt, "tokens": tokens, "text": tokenizer.decode(tokens), "top": rows}


def first_clear_answer(model: Any, processor: Any, question: list[str | None], out: Path) -> dict[str, Any]:
    for _ in range(100):
        if found := answer(model, processor, [part or random_words() for part in question], out):
            return found
    raise SystemExit("every question meets a near tie: try another seed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="llama.cpp's source")
    parser.add_argument("--seed", type=int, default=2)
    arguments, here = parser.parse_args(), Path(__file__).parent
    printable, out = text.prepare(arguments.source), here / "pictures"
    out.mkdir(exist_ok=True)
    random = np.random.default_rng(arguments.seed)
    for name, size in PICTURES.items():
        make_picture(size, random).save(out / name, optimize=True)
    token_area = (2 * TOWER["patch_size"]) ** 2
    processor = transformers.Qwen2VLImageProcessor(
        size={"shortest_edge": 64 * token_area, "longest_edge": MOST_TOKENS * token_area},
        patch_size=TOWER["patch_size"],
        image_mean=[0.4, 0.5, 0.6],
        image_std=[0.3, 0.4, 0.5],
    )
    tower = None
    for name in MODELS:
        # The same seed gives the weights that the model's file has.
        torch.manual_seed(json.loads((here / f"{name}.json").read_text())["seed"])
        language = text.make_model(COMMON | REFERENCES[name], printable)[0]
        torch.manual_seed(arguments.seed)
        model = with_tower(language, tower)
        if not tower:
            write_towers(model, processor, out)
        tower = model.model.visual
        answers = [first_clear_answer(model, processor, list(question), out) for question in QUESTIONS]
        (out / f"{name}.json").write_text(json.dumps(answers) + "\n")


if __name__ == "__main__":
    main()
