"""Mooncake's transfer engine, which lets a joiner read whole blocks straight from the source's memory.

It listens on every interface and asks for no secret. So it starts only when a fetch needs it, and memory is
registered with it only while that fetch lasts.
"""

import logging
import os
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.errors import CheckpointEngineError, RemoteError, ResourceError
from checkpoint_engine.formats.patching import Bytes
from checkpoint_engine.replication.messages import Fabric

logger = logging.getLogger(__name__)

CARDS = Path("/sys/class/infiniband")
_AMAZON = "0x1d0f"  # The PCI vendor of Elastic Fabric Adapters, which lack the queue pairs that "rdma" uses.
_TRIES = 3  # It keeps connections from fetch to fetch, and one may have broken meanwhile.


def rdma_cards(settings: Settings) -> list[str]:
    """Those named by `PS_P2P_STORE_RDMA_DEVICES`, else those that `NCCL_IB_HCA` lets through, else all."""
    if settings.p2p_store_rdma_devices:
        return [name.strip() for name in settings.p2p_store_rdma_devices.split(",") if name.strip()]
    present = sorted(os.listdir(CARDS)) if CARDS.is_dir() else []
    rule = os.environ.get("NCCL_IB_HCA", "").strip()
    excluding, rule = rule.startswith("^"), rule.removeprefix("^")
    exact, rule = rule.startswith("="), rule.removeprefix("=")
    names = tuple(filter(None, (entry.partition(":")[0].strip() for entry in rule.split(","))))
    return [card for card in present if not names or (card in names if exact else card.startswith(names)) != excluding]


def fabric_of(cards: list[str]) -> Fabric:
    vendors = [CARDS / card / "device/vendor" for card in cards]
    if any(vendor.is_file() and vendor.read_text().strip() == _AMAZON for vendor in vendors):
        return "efa"
    return "rdma" if cards else "tcp"


def go_on_without(error: CheckpointEngineError, required: bool) -> None:
    """Raises Mooncake's `error` if the user `required` Mooncake. Otherwise the caller goes on over ZeroMQ."""
    if required:
        raise error
    logger.warning("going on over ZeroMQ: %s", error)


def share_of(cards: list[str], position: int, ranks: int) -> list[str]:
    """The cards of one of a host's ranks. Neighbouring ranks get neighbouring cards, and none goes unused."""
    low = position * len(cards) // ranks
    return cards[low : max(low + 1, (position + 1) * len(cards) // ranks)]


class ReadError(RemoteError):
    """A read through Mooncake has ended in failure."""


class Mooncake:
    """One rank's transfer engine, for serving and for fetching. `position` among its host's ranks picks its cards."""

    def __init__(self, position: int, ranks_on_host: int) -> None:
        self.session = ""
        self._place = position, ranks_on_host
        self._lock = threading.Lock()
        self._engine: Any = None
        self._fabric: Fabric | None = None
        self._registered: Counter[int] = Counter()

    def start(self, settings: Settings, address: str) -> Fabric | None:
        """What it runs on; None if it is not to be used."""
        if settings.transport == "zmq":
            return None
        with self._lock:
            cards = share_of(rdma_cards(settings), *self._place)
            if settings.transport == "auto" and not (cards and find_spec("mooncake")):
                return None
            if self._engine is None:
                try:
                    self._start(address, fabric_of(cards), cards)
                except ResourceError as error:
                    go_on_without(error, settings.transport == "mooncake")
            return self._fabric

    def _start(self, address: str, fabric: Fabric, cards: list[str]) -> None:
        otherwise = "or set PS_TRANSPORT=zmq"
        try:
            from mooncake.engine import TransferEngine
        except ImportError as error:
            raise ResourceError(f"cannot load Mooncake ({error}): install the p2p extra, {otherwise}") from error
        if ":" in address:
            raise ResourceError(f"Mooncake needs an IPv4 address, not {address}: set PS_SERVE_ADDRESS, {otherwise}")
        engine = TransferEngine()
        if code := engine.initialize(address, "P2PHANDSHAKE", fabric, ",".join(cards)):
            raise ResourceError(f"Mooncake did not start on {cards or 'TCP'} (error {code}): see its log, {otherwise}")
        self._engine, self._fabric, self.session = engine, fabric, f"{address}:{engine.get_rpc_port()}"

    @contextmanager
    def registered(self, memories: Iterable[Bytes]) -> Iterator[None]:
        """Several fetches may hold the same memory."""
        engine, taken = self._engine, []
        try:
            for memory in memories:
                address = memory.ctypes.data
                with self._lock:
                    if not self._registered[address] and (code := engine.register_memory(address, len(memory))):
                        raise ResourceError(f"Mooncake cannot register {len(memory):,} bytes (error {code})")
                    self._registered[address] += 1
                taken.append(memory)
            yield
        finally:
            for memory in taken:
                address = memory.ctypes.data
                with self._lock:
                    self._registered[address] -= 1
                    if not self._registered[address]:
                        del self._registered[address]
                        engine.unregister_memory(address)

    def read(self, session: str, addresses: Sequence[int], targets: Sequence[Bytes]) -> None:
        """Blocks, and cannot be interrupted. The targets must be registered."""
        places, lengths = [target.ctypes.data for target in targets], [len(target) for target in targets]
        for _ in range(_TRIES):
            if not (code := self._engine.batch_transfer_sync_read(session, places, list(addresses), lengths)):
                return
        raise ReadError(f"Mooncake could not read from the source at {session} (error {code})")

    def close(self) -> None:
        self._engine = None
