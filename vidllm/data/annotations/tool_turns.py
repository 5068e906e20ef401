"""Read the tool calls of ms-swift's and LLaMA-Factory's records, which are turns of their own."""

import json
from typing import Any

from vidllm.errors import BadSample

_CALLS = ("tool_call", "function_call")
_RESULTS = ("tool_response", "observation")


def with_usual_tool_turns(turns: list[Any]) -> list[Any]:
    """Return the turns with each call among the `tool_calls` of an answer, and each result as a tool's turn."""
    usual: list[Any] = []
    for number, turn in enumerate(turns, 1):
        key = "from" if isinstance(turn, dict) and "from" in turn else "role"
        role = turn.get(key) if isinstance(turn, dict) else None
        if role in _RESULTS:
            usual.append(turn | {key: "tool"})
        elif role in _CALLS:
            follows_answer = usual and isinstance(usual[-1], dict) and usual[-1].get(key) in ("assistant", "gpt")
            answer = usual.pop() if follows_answer else {key: "assistant"}
            rest = {name: value for name, value in turn.items() if name not in (key, "content", "value")}
            usual.append(answer | rest | {"tool_calls": [*(answer.get("tool_calls") or []), *_calls(turn, number)]})
        else:
            usual.append(turn)
    return usual


def _calls(turn: dict[str, Any], number: int) -> list[dict[str, Any]]:
    content = turn.get("content") or turn.get("value")
    try:
        content = json.loads(content) if isinstance(content, str) else content
    except (ValueError, RecursionError):
        content = None
    calls = content if isinstance(content, list) else [content]
    if not all(isinstance(call, dict) and "name" in call for call in calls):
        raise BadSample(f"turn {number} is a tool call, but not JSON with a name and arguments.")
    return [{"type": "function", "function": call} for call in calls]
