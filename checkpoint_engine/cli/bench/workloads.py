"""The models that are measured, and a worker that loads them."""

import time
from collections.abc import Callable, Mapping
from math import prod

import numpy as np
import torch
import xxhash
from torch import Tensor

from checkpoint_engine.cli.bench import network
from checkpoint_engine.cli.launch import Child
from checkpoint_engine.errors import VerificationError
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.transports.buckets import Bucket, Weights
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import Receiver
from checkpoint_engine.worker import update_weights_from_ipc

Shapes = Mapping[str, tuple[int, ...]]


def qwen(scale: float, hidden: int = 896, inner: int = 4864, kv: int = 128, layers: int = 24) -> Shapes:
    """By default Qwen2.5-0.5B: 0.99 GB in bf16. A scale above 1 adds layers, and one below narrows them."""
    hidden, layers = max(8, round(hidden * min(scale, 1) / 8) * 8), round(layers * max(1, (scale - 0.275) / 0.725))
    layer = {
        "input_layernorm.weight": (hidden,),
        "self_attn.q_proj.weight": (hidden, hidden),
        "self_attn.q_proj.bias": (hidden,),
        "self_attn.k_proj.weight": (kv, hidden),
        "self_attn.k_proj.bias": (kv,),
        "self_attn.v_proj.weight": (kv, hidden),
        "self_attn.v_proj.bias": (kv,),
        "self_attn.o_proj.weight": (hidden, hidden),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    shapes = {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    return {"model.embed_tokens.weight": (151_936, hidden), **shapes, "model.norm.weight": (hidden,)}


def tiny_tensors(scale: float) -> Shapes:
    """As many as the experts of Kimi-K2 have: 60 layers of 384, each with three weights and their scales."""
    return {
        f"model.layers.{expert // 384}.mlp.experts.{expert % 384}.{projection}_proj.{part}": shape
        for expert in range(max(1, round(60 * 384 * scale)))
        for projection in ("gate", "up", "down")
        for part, shape in (("weight", (8, 16)), ("weight_scale_inv", (2, 4)))
    }


def filled(shapes: Shapes, value: float, device: str = "cpu") -> dict[str, Tensor]:
    return {name: torch.full(shape, value, dtype=torch.bfloat16, device=device) for name, shape in shapes.items()}


def random_weights(scale: float, seed: int = 0) -> dict[str, Tensor]:
    """The tensors of `qwen`, with random bits that are finite, so that no codec can save more than a sixteenth."""
    bits, finite = np.random.SFC64(seed), np.uint64(0xBFFF_BFFF_BFFF_BFFF)
    return {
        name: torch.from_numpy(bits.random_raw(prod(shape) // 4 + 1) & finite)
        .view(torch.bfloat16)[: prod(shape)]
        .view(shape)
        for name, shape in qwen(scale).items()
    }


def digest(tensors: Mapping[str, Tensor]) -> int:
    hashed = xxhash.xxh3_64()
    for tensor in tensors.values():
        hashed.update(tensor.view(torch.uint8).numpy().data)
    return hashed.intdigest()


def total_bytes(tensors: Mapping[str, Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


class Worker:
    """A worker whose loader copies each tensor that it receives into its own weights."""

    def __init__(
        self,
        shapes: Shapes,
        device: str = "cpu",
        network_of: int | None = None,
        slices: Mapping[str, tuple[slice, ...]] | None = None,
    ) -> None:
        """With `slices`, the worker holds only those slices of its tensors, as under tensor parallelism."""
        torch.set_num_threads(1)
        if network_of is not None:
            network.enter(network_of)
        if slices is not None:
            shapes = {name: torch.empty(shapes[name], device="meta")[where].shape for name, where in slices.items()}
        self._weights, self._slices = filled(shapes, 0, device), slices
        self._loader_s: list[float] = []
        self._receiver = Receiver()

    def load(self, address: str) -> None:
        spent_s = []

        def run(weights: Weights) -> None:
            start = time.perf_counter()
            for name, tensor in weights:
                self._weights[name].copy_(tensor)
            spent_s.append(time.perf_counter() - start)

        update_weights_from_ipc(None, address, run=run)
        self._loader_s.append(sum(spent_s))

    def answer(self, address: str) -> None:
        """Answer one call as an engine's worker does, keeping its record between calls."""

        def run(bucket: Bucket) -> None:
            for name, tensor in bucket.weights():
                self._weights[name].copy_(tensor)

        def choose(catalogue: Catalogue, only: object) -> Choice:
            return Choice(Want.of(catalogue, self._slices) if self._slices else None)

        self._receiver.receive(address, None, Loader(choose, run, None))

    def least_loader_s(self) -> float:
        """The time within its own loader, in the update where that was shortest."""
        return min(self._loader_s)

    def digest(self) -> int:
        return digest(self._weights)

    def check(self, value: float) -> None:
        """Fails the benchmark unless the timed updates did their job. Clears the weights for the next ones."""
        for name, tensor in self._weights.items():
            if any(bound != value for bound in tensor.aminmax()):
                raise VerificationError(f"the benchmark's worker did not get {name}")
            tensor.zero_()


def asking(worker: Child, rank: int) -> Callable[[list[tuple[str, str]]], object]:
    return lambda paths: worker.call("load", paths[rank][1])
