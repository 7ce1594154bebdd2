"""Windows for other hosts, through NIXL."""

from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack, closing

from torch import Tensor

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.wire import Ints
from checkpoint_engine.devices import host, nixl
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import ProtocolError, ResourceError
from checkpoint_engine.transports.pull.window import TRAILER_BYTES, Export, Window


class NixlWindow(Window):
    """A ring and an agent of its own. Registering memory is slow, so both are kept."""

    is_kept = True
    is_read_by_replicas = True

    def __init__(
        self, device: Device, nbytes: int, new_agent: Callable[[Sequence[Tensor]], nixl.Agent] = nixl.Agent
    ) -> None:
        if Settings.read().transport == "zmq":
            raise ResourceError("PS_TRANSPORT=zmq rules out NIXL in this process")
        with ExitStack() as cleanup:
            if device.torch_device.type == "cpu":
                memory = host.in_huge_pages(TRAILER_BYTES + nbytes)
            else:
                memory = cleanup.enter_context(closing(device.allocate(TRAILER_BYTES + nbytes))).memory
            super().__init__(device, memory)
            self._agent = cleanup.enter_context(closing(new_agent([memory])))
            # A replica checks the stamp after each read, and so never takes bytes from a window that has closed.
            cleanup.callback(self._write_stamp, 0)
            self._cleanup = cleanup.pop_all()
        self.export = Export(stamp=self.stamp, nbytes=len(memory), agent=self._agent.contact, address=memory.data_ptr())

    def _prepare(self, source: Export, sources: Ints, targets: Ints, nbytes: Ints) -> nixl.Read:
        if source.agent is None:
            raise ProtocolError("the ring is not one for NIXL")
        return self._agent.prepare(source.agent, source.address + sources, self.export.address + targets, nbytes)

    def forget(self, kept: Collection[Export] = ()) -> None:
        self._agent.forget([export.agent for export in kept if export.agent])

    def close(self) -> None:
        self._cleanup.close()
