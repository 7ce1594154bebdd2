"""Workers in their rank's own process, on threads of ours: an `LLM`'s, and the one behind a `Handover`."""

from types import SimpleNamespace

import torch

from checkpoint_engine import VllmEngine, update_weights_from_ipc
from checkpoint_engine.devices.cuda import gpu_id
from checkpoint_engine.fleet.vllm.callers import caller_for
from checkpoint_engine.loaders.handover import Handover
from checkpoint_engine.transports.needs import Choice
from checkpoint_engine.update.worker.loader import Loader
from tests.gpu.support import DELAYED, on
from tests.support.stand_in_objects import Llm
from tests.support.tensors import fingerprints, model


class GpuLlm(Llm):
    """As vLLM does, it counts on its device being the current one, and leaves copies queued."""

    def __init__(self, device):
        super().__init__(device_id=gpu_id(device.index))
        worker = SimpleNamespace(device=device)
        self.llm_engine = SimpleNamespace(model_executor=SimpleNamespace(driver_worker=worker))
        self.device, self.weights = device, on(device, model(9))
        self.derived = torch.empty_like(self.weights["w0"])

    def update_weights_from_ipc(self, handles):
        def run(bucket):
            for name, tensor in bucket.weights():
                self.weights[name].copy_(tensor)

        assert torch.cuda.current_device() == self.device.index
        index = self.device.index
        self.receiver.receive(handles[gpu_id(index)], index, Loader(lambda *_: Choice(), run, None))
        return {}

    def wake_up(self, tags=None):
        self.derived.copy_(self.weights["w0"])


def test_an_llm_is_called_on_its_device_and_between_the_work_of_its_own_stream(rig):
    def life(state, device):
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))  # vLLM gives its thread one.
        llm, source = GpuLlm(device), on(device, model())
        state.ps.publish("a", source, VllmEngine(llm), keep=0, verify=True)
        assert fingerprints({"w0": llm.derived}) == fingerprints({"w0": model()["w0"]})
        assert fingerprints(llm.weights) == fingerprints(model())

        llm.weights["w0"].copy_(source["w1"])  # It is still queued.
        caller_for(llm).call([("wake_up", {})], None)
        assert fingerprints({"w1": llm.derived}) == fingerprints({"w1": model()["w1"]})

    rig.job(1, env=DELAYED).each(life, torch.device(rig.device))


def test_a_handovers_tensors_are_ready_on_any_stream_and_outlast_the_ring(rig):
    def life(state, device):
        def update(run):
            state.ps.publish("a", model(), lambda paths: update_weights_from_ipc(None, paths[0][1], run=run))

        torch.cuda.set_device(device)
        handover, kept, seen = Handover(update), {}, {}
        with torch.cuda.stream(torch.cuda.Stream(device)):
            for bucket in iter(handover.take, None):
                assert {tensor.device for _, tensor in bucket} == {device}
                kept |= dict(bucket)
                seen |= fingerprints(bucket)
        assert seen == fingerprints(kept) == fingerprints(model())

    rig.job(1, env=DELAYED).each(life, torch.device(rig.device))
