"""A `ParameterServer` as the storage of `torch.distributed.checkpoint`.

Both classes make collective calls on the server, so every rank of its job must take part in the save or load.
A failure on one rank fails the save on all at once. The exception is a planner that raises in `finish_plan`: DCP then
never calls that rank's writer, so the other ranks wait for their timeout.
"""

import io
import os
import pickle
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint._nested_dict import flatten_state_dict, unflatten_state_dict
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import StorageReader, StorageWriter, WriteResult
from torch.futures import Future

from checkpoint_engine.base import wire
from checkpoint_engine.base.settings import Timeout
from checkpoint_engine.errors import SourceError, UsageError
from checkpoint_engine.fleet.options import FleetOptions
from checkpoint_engine.layout import dtypes
from checkpoint_engine.ps import ParameterServer, runtime_of
from checkpoint_engine.registry.outlines import gather_outline
from checkpoint_engine.sources import nesting
from checkpoint_engine.sources.options import Cast, Options, Rename
from checkpoint_engine.sources.shards import Piece, Shards
from checkpoint_engine.sources.strided import interleaved
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.rank.req_func import Paths
from checkpoint_engine.worker import receive_into

__all__ = ["ServerReader", "ServerWriter"]

_Name = str | os.PathLike[str] | None


class _SaveId(wire.Message):
    of_coordinator: str | None


class ServerWriter(StorageWriter):
    """`dcp.save(state, storage_writer=ServerWriter(ps, name))` registers and gathers `name`, ready for `update`.

    The checkpoint's version is the coordinator's `save_id`. It uses the pool; `dtype` and `rename` are as for
    `register_checkpoint`.
    """

    def __init__(
        self,
        ps: ParameterServer,
        name: str,
        *,
        dtype: Cast | None = None,
        rename: Rename | None = None,
        timeout: Timeout = None,
    ) -> None:
        self._runtime = runtime_of(ps)
        self._name = name
        self._options = Options(use_shared_memory_pool=True, dtype=dtype, rename=rename)
        self._timeout = timeout
        self._coordinates = False
        self.reset()

    def reset(self, checkpoint_id: _Name = None) -> None:
        self._name = self._name if checkpoint_id is None else os.fspath(checkpoint_id)
        self._save_id, self._spent = str(uuid.uuid4()), False

    def storage_meta(self) -> meta.StorageMeta:
        return meta.StorageMeta(checkpoint_id=self._name, save_id=self._save_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._coordinates = is_coordinator

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if self._spent:
            raise UsageError("this ServerWriter has saved already, and two saves cannot share a version: reset() it")
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Register and gather the checkpoint.

        This cannot wait for `finish`, which DCP calls only on the coordinator. A failure reaches every rank.
        """
        runtime, name = self._runtime, self._name
        flat: dict[str, Any] = {}
        results: list[WriteResult] = []

        def pieces() -> Iterator[tuple[str, Piece]]:
            for item in plan.items:
                data, fqn = planner.resolve_data(item), item.index.fqn
                if isinstance(data, io.BytesIO):
                    flat[fqn] = _value(data.getvalue())
                    results.append(WriteResult(item.index, len(data.getvalue()), name))
                else:
                    if (final := self._options.final_name(fqn)) is not None:
                        flat[fqn] = nesting.TensorName(final)
                    results.append(WriteResult(item.index, data.nbytes, name))
                    assert item.tensor_data is not None
                    offset, shape = item.tensor_data.chunk.offsets, item.tensor_data.size
                    yield from ((fqn, piece) for piece in _pieces(planner, fqn, data, offset, shape))

        with (
            runtime.in_use(),
            runtime.cluster.call("dcp.save", self._timeout) as call,
            runtime.registry.claim(name, runtime.registry.new_part(self._options)) as part,
        ):
            call.step = "register"
            replies = call.exchange(_SaveId(of_coordinator=self._save_id if self._coordinates else None))
            runtime.replicator.forget_loaded()
            runtime.registry.place(part, [], pieces(), call.progress)
            part.fill(call.progress)
            part.outline = _outline(flat, getattr(planner, "mappings", {}))
            runtime.registry.gather(call, name, part, next(filter(None, (r.of_coordinator for r in replies)), None))
        self._spent = True
        return _done(results)

    def finish(self, metadata: meta.Metadata, results: list[list[WriteResult]]) -> None:
        metadata.storage_meta = self.storage_meta()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False  # A name alone does not say which server.


def _pieces(planner: object, fqn: str, chunk: torch.Tensor, offset: Sequence[int], shape: Sequence[int]) -> list[Piece]:
    """Where a chunk lies in its tensor. DCP takes an interleaved shard for one region, so the DTensor is asked."""
    if regions := interleaved(fqn, getattr(planner, "state_dict", {}).get(fqn)):
        return [Piece(chunk[held.slices], start, shape) for held, start in regions]
    return [Piece.of_chunk(chunk, offset, shape)]


def _value(saved: bytes) -> Any:
    """The value that this rank's planner has just pickled, if JSON can hold it; else the pickle."""

    def refuse(name: str, tensor: object) -> None:
        raise SourceError(name)

    with suppress(pickle.UnpicklingError, SourceError):
        value = torch.load(io.BytesIO(saved), weights_only=True)
        if repr(nesting.restore(nesting.outline(value, "", refuse))) == repr(value):
            return value
    return nesting.Pickled(saved)


def _outline(flat: dict[str, Any], paths: dict[str, Any]) -> nesting.Outline:
    state = unflatten_state_dict(flat, {fqn: paths.get(fqn, (fqn,)) for fqn in flat})
    inner = {key: value for key, value in state.items() if not isinstance(value, nesting.TensorName)}
    return {key: nesting.outline(value, key, lambda name, _: name) for key, value in inner.items()}


class ServerReader(StorageReader):
    """`dcp.load(state, storage_reader=ServerReader(ps, name))` fills any sharding from a gathered checkpoint."""

    def __init__(self, ps: ParameterServer, name: str, *, timeout: Timeout = None) -> None:
        self._runtime = runtime_of(ps)
        self._name = name
        self._timeout = timeout
        self._values: dict[str, Any] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}

    def reset(self, checkpoint_id: _Name = None) -> None:
        self._name = self._name if checkpoint_id is None else os.fspath(checkpoint_id)

    def read_metadata(self) -> meta.Metadata:
        """Each tensor is shown as one chunk, since the server cuts regions itself."""
        runtime = self._runtime
        with runtime.in_use(), runtime.cluster.call("dcp.load", self._timeout) as call:
            manifest, checkpoint = runtime.registry.find(self._name)
            state = gather_outline(call, checkpoint)
            call.barrier()
        some_tensor = torch.empty(0)  # DCP flattens a list only if it holds tensors.
        state = nesting.restore(nesting.outline(state, "", lambda name, _: name), lambda name: some_tensor)
        self._values = {fqn: value for fqn, value in flatten_state_dict(state)[0].items() if value is not some_tensor}
        catalogue = manifest.layout.catalogue
        self._shapes = dict(zip(catalogue.names, catalogue.shapes, strict=True))
        entries: dict[str, meta.STORAGE_TYPES] = {fqn: meta.BytesStorageMetadata() for fqn in self._values}
        for (fqn, shape), code in zip(self._shapes.items(), catalogue.dtype.tolist(), strict=True):
            whole = meta.ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
            entries[fqn] = meta.TensorStorageMetadata(meta.TensorProperties(dtypes.TORCH[code]), whole.sizes, [whole])
        return meta.Metadata(entries, storage_meta=meta.StorageMeta(self._name, manifest.version, str(uuid.uuid4())))

    def set_up_storage_reader(self, metadata: meta.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Load the plan's items by running an update in which each rank acts as its own worker."""
        items = [item for item in plan.items if item.type != LoadItemType.BYTE_IO]
        targets: list[torch.Tensor] = []

        def receive(paths: Paths) -> None:
            state: dict[str, Shards] = {}
            for item in items:
                fqn = item.storage_index.fqn
                targets.append(planner.resolve_tensor(item).detach())
                pieces = _pieces(planner, fqn, targets[-1], item.storage_offsets, self._shapes[fqn])
                state.setdefault(fqn, Shards([])).pieces.extend(pieces)
            receive_into(state, paths[self._runtime.cluster.rank][1], strict=False)

        with self._runtime.in_use():
            options = UpdateOptions(self._timeout, check_finite=False)  # Loading restores whatever was saved.
            self._runtime.publisher.update(self._name, receive, options, FleetOptions())
        for item, target in zip(items, targets, strict=True):
            planner.commit_tensor(item, target)
        for item in plan.items:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, _saved(self._values[item.storage_index.fqn]))
        return _done(None)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _saved(value: Any) -> io.BytesIO:
    if isinstance(value, nesting.Pickled):
        return io.BytesIO(value)
    torch.save(value, saved := io.BytesIO())
    saved.seek(0)
    return saved


def _done(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
