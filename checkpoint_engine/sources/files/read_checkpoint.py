"""`read_checkpoint`: all of a checkpoint, or the part that a template asks for."""

from bisect import bisect_left
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from checkpoint_engine.errors import MismatchError, UsageError
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.files.reader import Paths, Reader
from checkpoint_engine.sources.files.stored import Read
from checkpoint_engine.sources.nesting import TensorName
from checkpoint_engine.sources.shards import Piece, is_sharded, shards_of

_ABSENT = object()


def read_checkpoint(
    path: Paths,
    template: Mapping[Any, Any] | None = None,
    map_location: str | int | torch.device | None = None,
    *,
    verify: bool = True,
) -> tuple[dict[Any, Any], list[str]]:
    """Read a checkpoint from disk, with no server. Returns the state, and the keys that the checkpoint lacks.

    Args:
        path: A safetensors or `torch.save` file; a Hugging Face or DCP folder; or a folder of
            `checkpoint_{rank}.pt` files, of which this rank's is read. Or a list of a base and the folders of its
            deltas, in any order, which gives the checkpoint that the last delta makes.
        template: Nested dicts and lists of the keys to read; by default all are. `None` takes a whole subtree. A
            tensor is filled in place, and a DTensor or `Piece` with just its region; dtypes and shapes must match.
            A key that is missing keeps its value here, and is listed by the shallowest dotted path that is absent.
        map_location: The device of the tensors that are made. By default the CPU.
        verify: Check what is read against the digests that `save` wrote. A digest covers a piece as one rank saved
            it, so each such piece that a region touches is read whole.
    """
    if not isinstance(template, Mapping | None):
        raise UsageError(f"a template is a dict, not a {type(template).__name__}")
    try:
        device = torch.device("cpu" if map_location is None else map_location)
    except (TypeError, RuntimeError):
        raise UsageError(f"map_location must name a device, not {map_location!r}") from None
    with closing(Reader(path, verify)) as reader:
        selection = _Selection(reader, device)
        state = selection.take(selection.stored) if template is None else selection.match_all(template, "")
        reader.run(selection.reads)  # Reading comes last, so a template that does not fit is left as it was.
    return state, selection.missing


class _Selection:
    """Matches a template with what is stored. It collects the `reads` that will fill it, and the `missing` keys."""

    def __init__(self, reader: Reader, device: torch.device) -> None:
        self._reader, self._device = reader, device
        self.reads: list[Read] = []
        self.missing: list[str] = []
        nested: set[str] = set()

        def mention(name: str) -> TensorName:
            nested.add(name)
            return TensorName(name)

        values = {key: nesting.restore(node, mention) for key, node in reader.index.outline.items()}
        self.stored = {name: TensorName(name) for name in reader.pieces if name not in nested} | values

    def take(self, node: Any) -> Any:
        if isinstance(node, TensorName):
            (dtype, shape), region = self._reader.dtype_and_shape(node.name), self._reader.extent(node.name)
            tensor = torch.empty(region.size, dtype=dtype, device=self._device)
            if not tensor.is_meta:
                self.reads += self._reader.plan(node.name, tensor, region.start)
            return tensor if region.size == shape else Piece(tensor, region.start, shape)
        if isinstance(node, dict):
            return {key: self.take(item) for key, item in node.items()}
        return type(node)(map(self.take, node)) if isinstance(node, list | tuple) else node

    def match_all(self, template: Any, prefix: str) -> Any:
        if isinstance(template, Mapping):
            return {key: self._match(item, f"{prefix}{key}") for key, item in template.items()}
        items = [self._match(item, f"{prefix}{index}") for index, item in enumerate(template)]
        return items if isinstance(template, list) else tuple(items)

    def _match(self, template: Any, path: str) -> Any:
        node = self._find(path)
        if node is _ABSENT:
            self.missing.append(path)
            return template
        if isinstance(template, Tensor) or is_sharded(template):
            self._fill(template, node, path)
            return template
        if isinstance(template, Mapping | list | tuple) and template:
            return self.match_all(template, f"{path}.")
        return self.take(node)

    def _fill(self, template: Any, node: Any, path: str) -> None:
        where = f"{path!r} in {self._reader.path}"
        if not isinstance(node, TensorName):
            raise MismatchError(f"{where} is a {type(node).__name__}, but a tensor in the template")
        dtype, shape = self._reader.dtype_and_shape(node.name)
        whole = template if is_sharded(template) else Piece.whole(template)
        for piece in shards_of(path, whole).pieces:
            tensor = piece.tensor.detach()
            if (tensor.dtype, piece.full_shape) != (dtype, shape):
                asked = f"{tensor.dtype} {list(piece.full_shape)}"
                raise MismatchError(f"{where} is {dtype} {list(shape)}, but {asked} in the template")
            if tensor.is_meta or tensor.layout is not torch.strided:
                raise MismatchError(f"{path!r} in the template is sparse or on the meta device, so it cannot be filled")
            self.reads += self._reader.plan(node.name, tensor, piece.offset)

    def _find(self, path: str) -> Any:
        """Look up stored state by dotted path, so that a flat template fits a nested checkpoint, and the reverse."""
        if path in self.stored:
            return self.stored[path]
        if path in self._by_path:
            return self._by_path[path]
        below = self._paths[bisect_left(self._paths, f"{path}.") : bisect_left(self._paths, f"{path}/")]
        leaves = [name for name in below if not (isinstance(node := self._by_path[name], dict | list | tuple) and node)]
        return {name[len(path) + 1 :]: self._by_path[name] for name in leaves} or _ABSENT

    @cached_property
    def _by_path(self) -> dict[str, Any]:
        return dict(nesting.walk(self.stored))

    @cached_property
    def _paths(self) -> list[str]:
        return sorted(self._by_path)
