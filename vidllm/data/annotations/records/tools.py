"""Read a record's tools and tool calls. In ms-swift's and LLaMA-Factory's records, calls are turns of their own."""

import json
from typing import Any

from vidllm.data.annotations.record import Record, parse_list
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


def read_tool_calls(calls: Any, number: int) -> list[Any]:
    """Return a turn's calls with their arguments as objects, which chat templates take. OpenAI's format has text."""
    if calls is None:
        return []
    calls = parse_list(calls)
    if not are_objects(calls):
        raise BadSample(f"the tool_calls of turn {number} are not a list of objects.")
    for call in calls:
        function = call.get("function", call)
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            try:
                function["arguments"] = json.loads(function["arguments"] or "{}")
            except (ValueError, RecursionError):
                raise BadSample(f"the arguments of a tool call in turn {number} are not valid JSON.") from None
    return calls


def tools_as_json(value: Any) -> str:
    """Return tools or tool calls as JSON, or nothing if there are none."""
    try:
        return json.dumps(value, ensure_ascii=False).encode().decode() if value else ""
    except (TypeError, ValueError, RecursionError):
        raise BadSample("its tools or tool calls repeat a key, or hold something else than JSON.") from None


def read_tools(record: Record) -> str:
    """Return the JSON schemas of the tools that the record offers, as JSON, or nothing."""
    name = record.find(("tools",))
    tools = name and parse_list(record.peek(name))
    return tools_as_json(tools) if are_objects(tools) and record.get("tools") else ""


def are_objects(value: Any) -> bool:
    """Say whether a value is a list of one or more objects."""
    return isinstance(value, list) and bool(value) and all(isinstance(entry, dict) for entry in value)
