"""How a worker takes an update: from a rank on its device, or, as a remote worker, by fetching it."""

import zmq

from checkpoint_engine.update.address import Address
from checkpoint_engine.update.worker import receiver


def receive(
    context: "zmq.Context[zmq.Socket[bytes]] | None", handle: str, device_index: int | None, loader: receiver.Loader
) -> str:
    """Returns the version that the worker now holds, or an empty one after a dry run."""
    address = Address.parse(handle)
    if address.listener is None:
        return receiver.receive(context, address, device_index, loader)
    from checkpoint_engine.receiving import remote  # It brings a rank's machinery, which other workers can do without.

    return remote.receive(address, device_index, loader)
