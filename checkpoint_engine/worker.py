"""What runs in an inference process. Importing it loads no web framework, CLI library, vLLM or CuPy."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import zmq

from checkpoint_engine.engines.vllm.worker import VllmColocateWorkerExtension
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.wants import Regions, Want, several
from checkpoint_engine.loaders.filling import Filler
from checkpoint_engine.sources.shards import Piece
from checkpoint_engine.transports.buckets import Bucket
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import receive

__all__ = ["VllmColocateWorkerExtension", "receive_into", "update_weights_from_ipc"]


def update_weights_from_ipc(
    zmq_ctx: "zmq.Context[zmq.Socket[bytes]] | None",
    zmq_handle: str,
    device_id: int | None = None,
    *,
    run: Callable[[list[tuple[str, Any]]], object],
    post_hook: Callable[[], object] | None = None,
    want: Mapping[str, Regions] | None = None,
) -> None:
    """Receive one update from the rank at `zmq_handle`, and return when every worker has loaded it.

    Args:
        zmq_ctx: Accepted, and not used: the connection outlasts the call, so it has a context of its own.
        zmq_handle: The address that `req_func` was given for this worker's device.
        device_id: This worker's CUDA index, which is checked against the rank's GPU. Ignored on the CPU.
        run: Called with `[(name, tensor), ...]` once per bucket. The tensors are borrowed until it returns. On
            CUDA it must read them on the current stream, or make that stream wait for the one that does.
        post_hook: Called when all workers have loaded all buckets, and the ring is freed.
        want: Only these tensors; of each, only the region that its slices give (None for all of it). For a
            list of such regions, each a tuple of slices, `run` gets the name once for each, with a `Piece`.
    """
    full_shapes: dict[str, tuple[int, ...]] = {}  # Of the tensors that are handed over as pieces.

    def choose(catalogue: Catalogue, selected: object) -> Choice:
        if want is None:
            return Choice()
        chosen = Want.of(catalogue, want)
        full_shapes.update({name: catalogue.shapes[catalogue.index[name]] for name in want if several(want[name])})
        return Choice(chosen)

    def load(bucket: Bucket) -> None:
        handed: list[tuple[str, Any]] = bucket.weights()
        if full_shapes:
            handed = [
                (name, Piece(tensor, start[: tensor.ndim], full_shapes[name]) if name in full_shapes else tensor)
                for (name, tensor), start in zip(handed, bucket.starts().tolist(), strict=True)
            ]
        run(handed)

    receive(zmq_handle, device_id, Loader(choose, load, post_hook))


class Received(NamedTuple):
    version: str
    missing: list[str]
    unexpected: list[str]


def receive_into(
    target: torch.nn.Module | Mapping[str, Any],
    zmq_handle: str,
    *,
    strict: bool = True,
    post_hook: Callable[[], object] | None = None,
) -> Received:
    """Take one update straight into a module or a state dict of tensors, DTensors, `Piece`s or lists of those pieces.

    Tensors of the wrong shape fail the update before any weight changes. So do missing and unexpected ones,
    unless `strict` is off. A tensor tied to one that the checkpoint has is not missing. A module ends as
    `load_state_dict` would leave it.
    """
    filler = Filler(target, strict)
    version = receive(zmq_handle, None, Loader(filler.choose, filler.run, post_hook))
    return Received(version, filler.missing, filler.unexpected)
