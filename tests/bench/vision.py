#!/usr/bin/env python3
"""Measure the full-size vision tower with made-up weights, beside llama.cpp: the time for a picture of 1,024 tokens,
and the error of its embeddings against transformers' in F32. It needs torch, transformers and pillow.

With --model, it also times that model's text with and without the tower.
"""

import argparse
import base64
import io
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import make_tower
import numpy as np
from client import post_completion
from hybrids import SHAPES, Hybrid
from made_up import MadeUpFile
from make_hybrid_model import END_OF_TEXT, add_layers, add_tokenizer
from PIL import Image
from qwen3_30b import import_gguf
from serving import Server, serve
from time_server import time_runs

SHAPE = SHAPES["qwen3.6"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
# What transformers calls the parts of the file's names.
NAMES = {
    "v.blk": "blocks",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    "v.post_ln": "merger.norm",
    ".ln": ".norm",
    "mm.0": "merger.linear_fc1",
    "mm.2": "merger.linear_fc2",
    "v.position_embd": "pos_embed",
    "v.patch_embd": "patch_embed.proj",
}


def write_short_model(gguf: Any, source: Path, out: Path) -> None:
    """Four layers with few experts, which load at once."""
    file, vocab = MadeUpFile(gguf, str(out), SHAPE.architecture, seed=1), END_OF_TEXT + 5
    add_tokenizer(file, source / "models/ggml-vocab-qwen2.gguf", vocab)
    file.header.add_chat_template(TEMPLATE)
    model = Hybrid(file, replace(SHAPE, layers=4, experts=16), lively=False)
    model.add_matrix("token_embd", vocab, SHAPE.hidden)
    add_layers(model)
    model.add_matrix("output", vocab, SHAPE.hidden)
    file.write()


def picture(side: int, seed: int) -> Image.Image:
    """Smooth blots of colour, at a size that no engine changes."""
    blots = np.random.default_rng(seed).integers(0, 256, (side // 12, side // 12, 3), np.uint8)
    return Image.fromarray(blots).resize((side, side))


def reference(gguf: Any, tower: Path, layers: int, image: Image.Image) -> np.ndarray:
    import torch
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe as qwen

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    weights, patch = {}, make_tower.PATCH
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"), torch.no_grad():
        for tensor in gguf.GGUFReader(tower).tensors:
            name = re.sub("|".join(map(re.escape, NAMES)), lambda found: NAMES[found[0]], tensor.name)
            weights[name] = torch.tensor(tensor.data).float()
        kernel = "patch_embed.proj.weight"
        weights[kernel] = torch.stack([weights[kernel], weights.pop(f"{kernel}.1")], 2)
        model = qwen.Qwen3_5MoeVisionModel(qwen.Qwen3_5MoeVisionConfig(depth=layers, out_hidden_size=SHAPE.hidden))
        model.load_state_dict(weights)
        side = image.width // (2 * patch)
        pixels = (torch.tensor(np.array(image)) / 127.5 - 1).view(side, 2, patch, side, 2, patch, 3, 1)
        patches = pixels.permute(0, 3, 1, 4, 6, 7, 2, 5).expand(-1, -1, -1, -1, -1, 2, -1, -1).flatten(0, 3).flatten(1)
        rows: np.ndarray = model.eval()(patches, torch.tensor([[1, 2 * side, 2 * side]])).pooler_output.cpu().numpy()
    del model, weights
    torch.cuda.empty_cache()
    return rows


def encode(server: Server, image: Image.Image) -> float:
    """The seconds from sending the pixels to the worker until the coordinator has the embeddings."""
    file, before_ns = io.BytesIO(), server.status()["requests"]["encoding_ns"]
    image.save(file, "PNG", compress_level=1)
    part = {"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"}}
    body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
    post_completion(server.url, body, "/v1/chat/completions").read()
    return float(server.status()["requests"]["encoding_ns"] - before_ns) / 1e9


@dataclass
class Bench:
    arguments: argparse.Namespace
    folder: Path

    def with_tower(self) -> list[str]:
        return ["--mmproj", str(self.folder / "mmproj.gguf"), "--chat-template", str(self.folder / "chat.jinja")]

    def terrace(self, device: str, runs: int) -> tuple[list[float], np.ndarray]:
        """Each picture's seconds, and the embeddings of the last, which is the one that llama.cpp gets."""
        flags = ["--device", device, "--max-context", "4096", "--dump-embeddings", str(self.folder / "rows")]
        with serve(self.arguments.terrace, str(self.folder / "short.gguf"), flags + self.with_tower()) as server:
            seconds = [encode(server, picture(self.arguments.side, seed)) for seed in reversed(range(runs))]
        return seconds, np.fromfile(self.folder / "rows", np.float32)

    def llama(self, device: str) -> tuple[list[float], np.ndarray]:
        dump = self.folder / f"llama-{device}"
        environment = {"MTMD_DEBUG_EMBEDDINGS": str(dump)} | ({"CUDA_VISIBLE_DEVICES": ""} if device == "host" else {})
        command = [self.arguments.llama_mtmd_cli, "-m", "short.gguf", "--mmproj", "mmproj.gguf", "--image", "0.png"]
        command += ["-p", "Look.", "-n", "1", "-c", "2048", "-v", "-t", str(len(os.sched_getaffinity(0)))]
        ended = subprocess.run(command, cwd=self.folder, env=os.environ | environment, capture_output=True, check=False)
        log = (ended.stdout + ended.stderr).decode(errors="replace")
        if not (found := re.search(r"encoding done in (\d+) ms", log)):
            sys.exit(log[-3000:])
        return [int(found[1]) / 1000], np.fromfile(dump, np.float32, offset=8)

    def time_text(self) -> None:
        model, flags = self.arguments.model, self.arguments.flags.split()
        chain, speeds = json.loads(Path(f"{model}.chain").read_text()), []
        for name, more in [("without the tower", []), ("with the tower", self.with_tower())]:
            with serve(self.arguments.terrace, model, flags + more) as server:
                speeds.append(statistics.median(time_runs(server.url, chain, 16, 256, runs=5)[1]))
                print(f"text {name}: {speeds[-1]:.1f} tok/s, {speeds[-1] / speeds[0]:.4f}x", flush=True)
                if more:
                    report(
                        "Terrace, beside that model",
                        [encode(server, picture(self.arguments.side, n)) for n in (1, 2, 3)],
                    )


def report(name: str, seconds: list[float], errors: str = "") -> None:
    print(f"{name:26} {' '.join(f'{each:.3f}' for each in seconds)} s{errors}", flush=True)


def compare(name: str, result: tuple[list[float], np.ndarray], expected: np.ndarray) -> None:
    errors = (result[1] - expected.ravel()) / np.sqrt(np.mean(expected**2))
    rms, largest = np.sqrt(np.mean(errors**2)), np.abs(errors).max()
    report(name, result[0], f"; error, as a share of the rows' RMS: {rms:.2e} in RMS, {largest:.2e} at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("terrace", help="the binary")
    parser.add_argument("source", type=Path, help="llama.cpp's source, or just its gguf-py and Qwen2 vocabulary")
    parser.add_argument("--llama-mtmd-cli", type=os.path.abspath, help="the binary; without it, Terrace runs alone")
    parser.add_argument("--devices", nargs="*", default=["0", "host"])
    parser.add_argument("--model", help="a full-size qwen3.6 of make_hybrid_model.py")
    parser.add_argument("--flags", default="--device 0 --mtp off", help="for that model's servers")
    parser.add_argument("--side", type=int, default=1024, help="of the picture, a multiple of 32 from 256 on")
    parser.add_argument("--layers", type=int, default=make_tower.LAYERS, help="of the tower")
    arguments = parser.parse_args()
    gguf, image = import_gguf(arguments.source), picture(arguments.side, 0)
    with tempfile.TemporaryDirectory() as name:
        bench = Bench(arguments, folder := Path(name))
        make_tower.write_tower(gguf, folder / "mmproj.gguf", SHAPE.hidden, arguments.layers)
        with ThreadPoolExecutor() as background:
            if arguments.devices:
                computing = background.submit(reference, gguf, folder / "mmproj.gguf", arguments.layers, image)
                write_short_model(gguf, arguments.source, folder / "short.gguf")
            image.save(folder / "0.png")
            (folder / "chat.jinja").write_text(TEMPLATE)
        for device in arguments.devices:
            compare(f"Terrace on {device}", bench.terrace(device, 1 if device == "host" else 4), computing.result())
        if arguments.model:
            bench.time_text()
        for device in arguments.devices if arguments.llama_mtmd_cli else []:
            compare(f"llama.cpp on {device}", bench.llama(device), computing.result())


if __name__ == "__main__":
    main()
