"""Nested state, such as an optimiser's, as flat tensors and a JSON outline of all the rest.

An outline is the state itself as JSON. What JSON lacks is an object with one key:

    {"$tensor": name}          a tensor, named by the keys on the way to it, joined by dots
    {"$tuple": [...]}  {"$set": [...]}  {"$dict": [[key, value], ...]}  {"$float": "inf"}  {"$dtype": "bfloat16"}
    {"$bytes": base64}         {"$pickle": base64} for an object that DCP pickled; it is never opened here

Tensors that an outline does not mention lie at the top level.
"""

import base64
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch

from checkpoint_engine.errors import SourceError
from checkpoint_engine.sources.shards import is_sharded

Outline = dict[str, Any]
"""From each top-level key that is not a tensor to its outline."""


@dataclass(frozen=True)
class TensorName:
    """Stands for a tensor in a restored outline."""

    name: str


class Pickled(bytes):
    """What `torch.save` made of an object that JSON cannot hold."""


def outline(value: Any, path: str, tensor: Callable[[str, Any], str | None]) -> Any:
    """The outline of a value. `tensor(dotted_name, tensor)` gives each tensor's final name, or None to drop it."""

    def inner(key: object, item: Any) -> Any:
        return outline(item, f"{path}.{key}" if path else str(key), tensor)

    if isinstance(value, TensorName):
        return {"$tensor": value.name}
    if isinstance(value, torch.Tensor) or is_sharded(value):
        name = tensor(path, value)
        return None if name is None else {"$tensor": name}
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"$float": repr(float(value))}
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: inner(key, item) for key, item in value.items()}
        return {"$dict": [[inner(key, key), inner(key, item)] for key, item in value.items()]}
    if isinstance(value, list | tuple | set):
        items = [inner(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$set" if isinstance(value, set) else "$tuple": items}
    if isinstance(value, bytes):
        return {"$pickle" if isinstance(value, Pickled) else "$bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"$dtype": str(value).removeprefix("torch.")}
    raise SourceError(f"{path!r} is a {type(value).__name__}, which is neither a tensor nor a plain value")


def restore(node: Any, tensor: Callable[[str], Any] = TensorName) -> Any:
    """The reverse of `outline`."""
    if isinstance(node, list):
        return [restore(item, tensor) for item in node]
    if not isinstance(node, dict):
        return node
    if not any(key.startswith("$") for key in node):
        return {key: restore(item, tensor) for key, item in node.items()}
    match node:
        case {"$tensor": str(name)}:
            return tensor(name)
        case {"$tuple": list(items)}:
            return tuple(restore(items, tensor))
        case {"$set": list(items)}:
            return set(restore(items, tensor))
        case {"$dict": list(pairs)}:
            return dict(restore(pairs, tensor))
        case {"$float": str(text)}:
            return float(text)
        case {"$bytes": str(text)}:
            return base64.b64decode(text)
        case {"$pickle": str(text)}:
            return Pickled(base64.b64decode(text))
        case {"$dtype": str(name)} if isinstance(dtype := getattr(torch, name, None), torch.dtype):
            return dtype
    raise SourceError(f"malformed outline of nested state, at {str(node)[:80]}")


def unrestore(restored: Any) -> Any:
    """The outline that `restore` was given, with its default of a `TensorName` for each tensor."""
    return outline(restored, "", lambda name, _: name)


def merge(first: Any, second: Any) -> Any:
    """Restored outlines of two ranks, as one. Where both have a value, the first one's counts."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: merge(first.get(key), second.get(key)) for key in first | second}
    if isinstance(first, list) and isinstance(second, list):
        return [*map(merge, first, second), *first[len(second) :], *second[len(first) :]]
    return second if first is None else first


def merge_all(texts: Iterable[str | bytes]) -> dict[str, Any]:
    """Ranks' outlines, as JSON, restored and merged."""
    return reduce(merge, ({key: restore(node) for key, node in json.loads(text).items()} for text in texts), {})


def walk(state: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything within a state, containers too, with its dotted name."""
    inside = (
        state.items() if isinstance(state, Mapping) else enumerate(state) if isinstance(state, list | tuple) else ()
    )
    for key, item in inside:
        name = f"{path}.{key}" if path else str(key)
        yield name, item
        yield from walk(item, name)
