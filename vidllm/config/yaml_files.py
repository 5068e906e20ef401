"""Parse the YAML of configs, overrides and mixtures, without YAML's surprises."""

import re
from collections.abc import Callable
from functools import cache
from typing import Any, ClassVar

import yaml

from vidllm.errors import VidllmError

MAX_VALUES = 1_000_000
MAX_DEPTH = 64
_TAG = "tag:yaml.org,2002:"

Key = tuple[str, ...]
"""The mapping keys that lead to a value. Positions in lists are left out."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        letter: [(tag, pattern) for tag, pattern in resolvers if tag != f"{_TAG}timestamp"]
        for letter, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


# YAML 1.1 takes 1e-4 for text.
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[-+]?\d[\d_]*(\.[\d_]*)?[eE][-+]?\d+$"), "-+0123456789")


def parse_yaml(text: str | bytes, name: str, is_text: Callable[[Key], bool], repeats_allowed: bool = False) -> Any:
    """Return the value of a YAML document. `name` is what errors call it.

    Where `is_text` holds for a key, its value stays as it was typed: `0123` is not a number, and `no` not a flag.
    Elsewhere a leading zero does not make a number octal. A repeated key is an error, unless `repeats_allowed`.
    """

    @cache
    def count(node: yaml.Node, depth: int) -> int:
        """Return how many values a node has once its aliases are expanded, without expanding them."""
        if depth > MAX_DEPTH:
            raise RecursionError
        if isinstance(node, yaml.ScalarNode):
            return 1
        children = node.value if isinstance(node, yaml.SequenceNode) else [value for _, value in node.value]
        return 1 + sum(count(child, depth + 1) for child in children)

    def visit(node: yaml.Node, key: Key) -> yaml.Node:
        """Return a copy, since an alias may stand for a number in one place and for text in another."""
        if isinstance(node, yaml.ScalarNode):
            return _retag(node, is_text(key))
        if isinstance(node, yaml.SequenceNode):
            return yaml.SequenceNode(node.tag, [visit(item, key) for item in node.value], node.start_mark)
        if not repeats_allowed:
            _refuse_repeats(node, name)
        pairs = [(k, visit(v, key if k.value == "<<" else (*key, str(k.value)))) for k, v in node.value]
        return yaml.MappingNode(node.tag, pairs, node.start_mark)

    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is not None and count(root, 0) > MAX_VALUES:
            raise VidllmError(f"{name} has over {MAX_VALUES:,} values once its aliases are expanded.")
        return None if root is None else loader.construct_document(visit(root, ()))
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise VidllmError(f"{name}{line}: not valid YAML: {_cause(error)}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise VidllmError(f"{name}: not valid YAML: {str(error).splitlines()[0]}.") from None
    except RecursionError:
        raise VidllmError(f"{name} is nested over {MAX_DEPTH} levels deep.") from None


def _retag(node: yaml.ScalarNode, is_text: bool) -> yaml.ScalarNode:
    tag = node.tag
    value = node.value
    if is_text and tag in (f"{_TAG}int", f"{_TAG}float", f"{_TAG}bool"):
        tag = f"{_TAG}str"
    elif tag == f"{_TAG}int":
        value = re.sub(r"^([-+]?)0[0_]*(?=\d)", r"\1", value)
    return yaml.ScalarNode(tag, value, node.start_mark)


def _refuse_repeats(mapping: yaml.Node, name: str) -> None:
    lines: dict[str, int] = {}
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in lines:
                raise VidllmError(
                    f"{name}:{key.start_mark.line + 1}: not valid YAML: found duplicate key {key.value}, which is on "
                    f"line {lines[key.value]} too. Remove one, or start a new entry of a list with a dash."
                )
            lines[key.value] = key.start_mark.line + 1


def _cause(error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    culprit = mark.buffer[mark.pointer or 0] if mark and mark.buffer else ""
    if culprit == "\t":
        return "the line has a tab. Indent with spaces"
    if culprit == "," and "block" in str(error):
        return "the line has a trailing comma. Remove it"
    if "alias" in str(error):
        return f"{error.problem}. Put a value that starts with * in quotes"
    line = mark.buffer[: mark.pointer].rpartition("\n")[2] if mark and mark.buffer else ""
    if error.problem == "found unhashable key" or re.search(r": \{\{", line):
        return "a value starts with {{. Put a template in quotes"
    return str(error.problem)
