"""Write token_ids.json: texts, and their ids under the default model's own tokenizer.json.

Usage: record_token_ids.py TOKENIZER.json
"""

import json
import sys
from pathlib import Path

from tokenizers import Tokenizer

TEXTS = [
    "Why is the sky blue? It's 12345 km,  9 o'clock.",
    "Привет, 你好 こんにちは नमस्ते مرحبا cafe\u0301 🦀",
    "def f(x):\r\n\treturn  [1,   22]\n\n    # end  ",
    "<|start_of_role|>user<|end_of_role|> <fim_prefix>a<|end_of_text|>\n<|end_of",
]

tokenizer = Tokenizer.from_file(sys.argv[1])
lines = (json.dumps([text, tokenizer.encode(text).ids], ensure_ascii=False) for text in TEXTS)
Path(__file__).with_name("token_ids.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
