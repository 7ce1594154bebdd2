"""A worker whose experts are fused, as an engine's are. It traces its loader once, and replays that."""

import re

import torch
from torch.nn import Parameter

from checkpoint_engine.engines.tracing.dry_run import dry_run, offered_of
from checkpoint_engine.engines.tracing.replay import Replay, Replayer
from checkpoint_engine.engines.tracing.trace import Trace, demands_of
from checkpoint_engine.transports.needs import Choice, Needs
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import receive
from tests.support.tensors import fingerprints

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight")


def share_of(state, rank, size):
    """What worker `rank` of `size` holds of a trainer's tensors. Only the experts are divided, by their inner size."""

    def cut(name, tensor):
        if name.endswith("experts.gate_up_proj"):
            return torch.cat([half.chunk(size, 1)[rank] for half in tensor.chunk(2, 1)], 1)
        return tensor.chunk(size, 2)[rank] if name.endswith("experts.down_proj") else tensor

    return {name: cut(name, tensor.detach()) for name, tensor in state.items()}


class FusedWorker:
    stock_loaders = ()

    def __init__(self, like, device="cpu", rank=0, size=1):
        """`like` has the tensors of this worker's share, whose values do not count."""
        self.model, self._rank, self._size, self._traced = torch.nn.Module(), rank, size, {}
        for name, tensor in like.items():
            *path, leaf = name.split(".")
            layer = self.model
            for step in path:
                layer = layer._modules.setdefault(step, torch.nn.Module())
            layer.register_parameter(
                leaf, Parameter(torch.zeros(tensor.shape, dtype=tensor.dtype, device=device), False)
            )

    def stand_ins(self, layer):
        return {name: Parameter(held.to("meta"), False) for name, held in layer.named_parameters(recurse=False)}

    def load_weights(self, weights):
        for name, tensor in weights:
            if (match := _EXPERT.fullmatch(name)) is None:
                self.model.get_parameter(name).data.copy_(tensor)
            elif match[3] == "down":
                self.model.get_parameter(f"{match[1]}.down_proj").data[int(match[2])].copy_(self._own(tensor, 1))
            else:
                both = self.model.get_parameter(f"{match[1]}.gate_up_proj").data[int(match[2])]
                both.chunk(2)[match[3] == "up"].copy_(self._own(tensor, 0))

    def _own(self, tensor, dim):
        return tensor.chunk(self._size, dim)[self._rank]

    def load(self, address, after_bucket=lambda bucket: None):
        replays = []

        def choose(catalogue, selected):
            if catalogue.key not in self._traced:
                offered = offered_of(catalogue, selected)
                trace = Trace.of(dry_run(self, offered), offered, lambda target: True, set())
                assert not trace.for_loader
                self._traced[catalogue.key] = trace, *demands_of(catalogue, [trace])
            trace, want, in_fragments = self._traced[catalogue.key]
            replays.append(Replay(trace, Replayer(torch.device("meta")), dict(self.model.named_modules()), None))
            return Choice(want, Needs(holds_layers=True), in_fragments)

        def run(bucket):
            replays[0].load(bucket)
            after_bucket(bucket)

        receive(address, None, Loader(choose, run, lambda: replays[0].require_finished()))

    def fingerprints(self):
        return fingerprints(self.model.state_dict())
