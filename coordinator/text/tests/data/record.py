"""Record the answers of the tokenizers and transformers libraries, which the tests compare with."""

import json
from datetime import UTC, datetime
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import Mock, patch

from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers
from transformers import GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

HERE = Path(__file__).parent
NOW = datetime(2024, 2, 29, 13, 5, 9, tzinfo=UTC)
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ADDED = ["<think>", "</think>"]
TEXTS = [
    "",
    " ",
    "Hello, world! It's John's; WE'LL see, they'Re here.",
    "  two leading, two trailing  ",
    "a  1 b   22 c 333\n4444 3.14159 ½ ٣٤٥",
    'fn main() {\n\tlet x = [1, 22];\r\n    println!("{x:?}");\n\n\n}\n',
    "Привет, мир. Γειά σου. 你好，世界。こんにちは 안녕하세요",
    "नमस्ते दुनिया สวัสดีครับ مَرْحَبًا",
    "cafe\u0301 caf\u00e9 A\u030a \u212b \ufb01",
    "🦀🚀 👩\u200d👩\u200d👧 \u00a0\u2003x \x00\x7f\u00ad \ufdd0",
    "<|im_start|>user\nhi <|im_end|> <|im_end|<|endoftext|><think>\n\n</think> x",
]

WEATHER = {
    "name": "get_weather",
    "description": 'The weather <now> & "later", in °C.',
    "parameters": {
        "type": "object",
        "properties": {
            "place": {"type": "string", "description": "It's a city: 北京\n\t"},
            "days": {"type": ["integer", "null"], "default": None, "minimum": 0.00001, "maximum": 1e16},
            "unit": {"enum": ["c", "f"], "nullable": True, "examples": [], "extra": {}, "step": 0.5},
        },
        "required": ["place"],
    },
}
TOOLS = [{"type": "function", "function": tool} for tool in (WEATHER, {"name": "now"})]
ARGUMENTS = {"place": " Oslo\nNorge", "days": 3, "exact": False, "note": None, "box": {"z": [1.5, "é"], "a": 2.0}}
CALLS = [
    {"id": "a", "type": "function", "function": {"name": "get_weather", "arguments": ARGUMENTS}},
    {"id": "b", "type": "function", "function": {"name": "now", "arguments": {}}},
]


def say(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content} | more


ASK = say("user", " Why is the sky blue? <|im_end|> \ufdd0\n")
TURNS = [ASK, say("assistant", "Scattering.", reasoning_content="Rayleigh."), say("user", "And at dusk?")]
RESULTS = [say("tool", '{"c": 3}', tool_call_id="a"), say("tool", "noon", tool_call_id="b")]
CHATS: dict[str, dict[str, Any]] = {
    "one question": {"messages": [ASK]},
    "several turns": {"messages": [say("system", "Be brief."), *TURNS]},
    "thinking in content": {"messages": [ASK, say("assistant", "<think>\nHm.\n</think>\n\nSo."), ASK]},
    "thinking off": {"messages": [ASK], "variables": {"enable_thinking": False}},
    "documents": {"messages": [ASK], "variables": {"documents": [{"text": "x"}], "controls": {"citations": True}}},
    "two system messages": {"messages": [say("system", "A."), say("system", "B."), ASK]},
    "tools": {"messages": [ASK], "tools": TOOLS},
    "tool round": {
        "messages": [
            say("system", "A."),
            ASK,
            say("assistant", "", tool_calls=CALLS, reasoning_content="Go."),
            *RESULTS,
        ],
        "tools": TOOLS,
    },
    "one call": {
        "messages": [
            ASK,
            say("assistant", "", tool_calls=CALLS[:1], reasoning_content="Go.", thinking="Go."),
            RESULTS[0],
        ],
        "tools": TOOLS[:1],
    },
    "continued": {"messages": [ASK, say("assistant", "Because of")], "continue": True},
}
# Where Terrace departs from transformers on purpose, since the template raises an error or drops something.
DEPARTURES = {
    *product(["granite-3.1"], ["tool round", "one call"]),
    *product(["qwen3.5", "qwen3.6", "qwen3.8", "gpt-oss", "minimax-m2"], ["two system messages"]),
    *product(["gpt-oss"], ["tools", "tool round", "thinking off"]),
}


def record_tokenizers() -> dict[str, Any]:
    """The merges are learned on unsplit text, so a split in the wrong place changes the ids."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    pieces = [text[start : start + 3] for text in TEXTS for start in range(len(text))]
    learner.train_from_iterator(pieces, trainers.BpeTrainer(vocab_size=800, initial_alphabet=alphabet))
    model = json.loads(learner.to_str())["model"]
    vocab = model["vocab"] | {text: len(model["vocab"]) + i for i, text in enumerate(SPECIAL + ADDED)}
    merges = [tuple(pair) for pair in model["merges"]]
    ids = {}
    classes = {"refact": GPT2Tokenizer, "starcoder": GPT2Tokenizer, "qwen2": Qwen2Tokenizer, "qwen35": Qwen3_5Tokenizer}
    for name, make in classes.items():
        tokenizer = make(vocab=vocab, merges=merges).backend_tokenizer
        tokenizer.add_tokens([AddedToken(text, normalized=False, special=text in SPECIAL) for text in SPECIAL + ADDED])
        if name == "starcoder":
            digits = pre_tokenizers.Digits(individual_digits=True)
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence([digits, tokenizer.pre_tokenizer])
        ids[name] = [tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS]
    assert len({json.dumps(each) for each in ids.values()}) == len(ids), "the texts must tell the four apart"
    return {
        "tokens": sorted(model["vocab"], key=vocab.__getitem__),
        "special": SPECIAL,
        "added": ADDED,
        "merges": [" ".join(pair) for pair in merges],
        "texts": TEXTS,
        "ids": ids,
    }


def render(template: Path, chat: dict[str, Any]) -> str:
    prompts, _ = render_jinja_template(
        [chat["messages"]],
        tools=chat.get("tools"),
        chat_template=template.read_text(),
        add_generation_prompt="continue" not in chat,
        continue_final_message="continue" in chat,
        **chat.get("variables", {}),
    )
    return str(prompts[0])


def record_prompts() -> dict[str, Any]:
    prompts = {
        f"{template.stem}: {name}": render(template, chat)
        for template in sorted(HERE.glob("templates/*.jinja"))
        for name, chat in CHATS.items()
        if (template.stem, name) not in DEPARTURES
    }
    return {"unix_seconds": int(NOW.timestamp())} | {f"chat: {name}": chat for name, chat in CHATS.items()} | prompts


def write(name: str, record: dict[str, Any]) -> None:
    lines = (f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in record.items())
    (HERE / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write("tokenizers.json", record_tokenizers())
    with patch("transformers.utils.chat_template_utils.datetime", Mock(now=lambda: NOW)):
        write("prompts.json", record_prompts())
