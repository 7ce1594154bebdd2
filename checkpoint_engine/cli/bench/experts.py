"""Many small experts against the same bytes in two, from fused parameters into fused parameters."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.cli.bench.measuring import Options, Row, best_of, in_own_process
from checkpoint_engine.cli.bench.piped_engine import PipedEngine
from checkpoint_engine.cli.launch import Child
from checkpoint_engine.devices.cuda import gpu_id
from checkpoint_engine.engines.tracing.dry_run import dry_run, offered_of
from checkpoint_engine.engines.tracing.replay import Replay, Replayer
from checkpoint_engine.engines.tracing.trace import Trace, demands_of
from checkpoint_engine.errors import VerificationError
from checkpoint_engine.layout.catalogue import Catalogue
from checkpoint_engine.layout.fp8 import Fp8Format, Fp8Tensors
from checkpoint_engine.ps import ParameterServer
from checkpoint_engine.sources.memory.stacks import Stack
from checkpoint_engine.transports.needs import Choice, Needs
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import Receiver

_MANY, _FEW, _BLOCK = 128, 2, 128
_FP8 = Fp8Format(_BLOCK, _BLOCK, "_scale_inv")


def rows(options: Options) -> Iterator[Row]:
    yield from in_own_process(on_device, options, "cpu", _BLOCK)


def on_device(options: Options, device: str, hidden: int) -> Iterator[Row]:
    """Compare many experts with few on one device. At a scale of 1 the model has 48 layers."""
    torch.set_num_threads(1)
    layers, device_ids = max(1, round(48 * options.scale)), [] if device == "cpu" else [gpu_id(0)]
    for fp8, target in ((False, 1.3), (True, 1.5)):
        with ExitStack() as stack:
            publishes, workers = [], []
            for experts in (_MANY, _FEW):
                sizes = layers, experts, hidden, _BLOCK * _MANY // experts, device
                workers.append(stack.enter_context(Child(_Worker, *sizes, fp8)))
                engine = PipedEngine(workers[-1:], device_ids=device_ids, quantised=fp8)
                ps = stack.enter_context(ParameterServer(world_size=1, device=device))
                publishes.append(partial(_publish, ps, _Experts(*sizes, fp8=False, value=1), engine))
            for keep in (0, 1):
                many, few = best_of(options.repeats, *(partial(publish, keep) for publish in publishes))
                for worker in workers:
                    worker.call("check")
                name = f"publish of {3 * _MANY * layers:,} experts' tensors{' in FP8' * fp8}, keep={keep}"
                yield Row(name, many, f"the same bytes in {_FEW} experts", few, target)


def _publish(ps: ParameterServer, model: "_Experts", engine: PipedEngine, keep: int) -> None:
    ps.publish("bench", list(model.stacks()), engine, keep=keep)


class _Experts(Module):
    """Layers of fused experts, with the names of Qwen3-MoE's checkpoint and a loader like an engine's."""

    stock_loaders: tuple[str, ...] = ()

    def __init__(self, layers: int, experts: int, hidden: int, inner: int, device: str, fp8: bool, value: int) -> None:
        super().__init__()
        self.layers = torch.nn.ModuleList(Module() for _ in range(layers))
        for layer in self.layers:
            for name, (height, width) in {"gate_up": (2 * inner, hidden), "down": (hidden, inner)}.items():
                weight = torch.full((experts, height, width), value, dtype=torch.bfloat16, device=device)
                tensors = {f"{name}_weight": weight.to(torch.float8_e4m3fn) if fp8 else weight}
                if fp8:
                    scales = torch.zeros(experts, height // _BLOCK, width // _BLOCK, device=device)
                    tensors[f"{name}_weight{_FP8.suffix}"] = scales
                for attribute, tensor in tensors.items():
                    layer.register_parameter(attribute, Parameter(tensor, requires_grad=False))

    @property
    def model(self) -> Module:
        return self

    def _projection(self, layer: int, projection: str, leaf: str) -> Tensor:
        """A view of one projection of all of a layer's experts."""
        fused: Tensor = getattr(self.layers[layer], f"down_{leaf}" if projection == "down" else f"gate_up_{leaf}").data
        return fused if projection == "down" else fused.chunk(2, 1)[projection == "up"]

    def stacks(self) -> Iterator[tuple[str, Stack]]:
        """What `publish` makes of such a model of transformers."""
        for layer in range(len(self.layers)):
            for projection in ("gate", "up", "down"):
                stacked = self._projection(layer, projection, "weight")
                names = _names(layer, projection, len(stacked))
                yield names[0], Stack(names, stacked)

    def stand_ins(self, layer: Module) -> dict[str, Tensor]:
        return {name: Parameter(held.to("meta"), False) for name, held in layer.named_parameters(recurse=False)}

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        for name, tensor in weights:
            _, _, layer, _, _, expert, projection, leaf = name.split(".")
            self._projection(int(layer), projection.removesuffix("_proj"), leaf)[int(expert)].copy_(tensor)


@cache
def _names(layer: int, projection: str, experts: int) -> tuple[str, ...]:
    return tuple(f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj.weight" for expert in range(experts))


class _Worker:
    """It traces its loader once and replays it, as the workers of vLLM and SGLang do."""

    def __init__(self, *sizes_and_fp8: Any) -> None:
        torch.set_num_threads(1)
        self._model = _Experts(*sizes_and_fp8, value=0)  # type: ignore[misc]
        self._traced: tuple[Trace, Choice] | None = None
        self._receiver = Receiver()

    def answer(self, address: str) -> None:
        replays = []

        def choose(catalogue: Catalogue, selected: Ints | None) -> Choice:
            if self._traced is None:
                offered = offered_of(catalogue, selected)
                trace = Trace.of(dry_run(self._model, offered), offered, lambda target: True, set())
                want, in_fragments = demands_of(catalogue, [trace])
                self._traced = trace, Choice(want, Needs(holds_layers=True), in_fragments)
            layers = dict(self._model.named_modules())
            replays.append(Replay(self._traced[0], Replayer(torch.device("meta")), layers, None))
            return self._traced[1]

        def survey(catalogue: Catalogue, selected: Ints | None) -> Needs:
            return Needs(fp8=(Fp8Tensors.of(_FP8, range(len(catalogue))),))

        self._receiver.receive(address, None, Loader(choose, lambda bucket: replays[0].load(bucket), None, survey))

    def check(self) -> None:
        """Fails the benchmark unless every weight is 1. Clears the weights for the next updates."""
        largest = torch.finfo(torch.float8_e4m3fn).max
        for name, held in self._model.named_parameters():
            value = 1 / largest if name.endswith(_FP8.suffix) else largest if held.itemsize == 1 else 1
            if any(abs(float(bound) / value - 1) > 1e-6 for bound in held.float().aminmax()):
                raise VerificationError(f"the benchmark's worker did not get {name}")
            held.view(torch.uint8).zero_()
