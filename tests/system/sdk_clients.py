"""Talk to a running service through the openai and anthropic packages. It must serve the default model.

Usage: sdk_clients.py URL
"""

import json
import sys
from typing import Any

import anthropic
import openai

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOL = {"name": "get_weather", "description": "Get the current weather in a city."}
QUESTION = {"role": "user", "content": "What is the weather in Oslo now?"}
RESULT = '{"temperature_celsius": 17}'


def check_openai(url: str) -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    model = client.models.list().data[0].id
    common: dict[str, Any] = {"model": model, "temperature": 0, "max_tokens": 48}
    response_format = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
    request: dict[str, Any] = {"messages": [{"role": "user", "content": "Name Norway's capital, in JSON."}]}
    answer = client.chat.completions.create(**request | common | {"response_format": response_format})
    assert json.loads(answer.choices[0].message.content) == {"city": "Oslo"}, answer

    request = common | {
        "messages": [QUESTION],
        "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
    }
    with client.chat.completions.stream(**request) as stream:
        choice = stream.get_final_completion().choices[0]
    assert choice.finish_reason == "tool_calls" and choice.message.tool_calls, choice
    call = choice.message.tool_calls[0]
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Oslo"}), call
    request["messages"] += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    answer = client.chat.completions.create(**request)
    assert "17" in answer.choices[0].message.content, answer
    print("openai:", answer.choices[0].message.content)


def check_anthropic(url: str) -> None:
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    request: dict[str, Any] = {"model": "any", "messages": [QUESTION], "tools": [TOOL | {"input_schema": SCHEMA}]}
    counted = client.messages.count_tokens(**request).input_tokens
    request |= {"max_tokens": 48, "extra_body": {"temperature": 0}}
    with client.messages.stream(**request | {"tool_choice": {"type": "any"}}) as stream:
        message = stream.get_final_message()
    call = message.content[-1]
    assert message.stop_reason == "tool_use" and call.type == "tool_use", message
    assert (call.name, call.input) == ("get_weather", {"city": "Oslo"}), call
    assert message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0) == counted, message
    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    request["messages"] += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    answer = client.messages.create(**request)
    assert "17" in answer.content[0].text, answer
    print("anthropic:", answer.content[0].text)


if __name__ == "__main__":
    check_openai(sys.argv[1])
    check_anthropic(sys.argv[1])
