"""NIXL over UCX: one process reads another's memory, by RDMA or, within a host, through shared memory.

UCX's TCP transport is never used: there a reader that dies can crash the process that it reads from, and an abandoned
read goes on writing. NIXL's listener stays off, so no port is opened. Its Python wrapper is bypassed, because that
makes the progress thread spin on a core.
"""

import logging
import os
import secrets
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.base.wire import Ints, Message
from checkpoint_engine.devices.rdma import rdma_cards, share_of
from checkpoint_engine.errors import RemoteError, ResourceError

logger = logging.getLogger(__name__)

POLL_S = 0.00005
"""How long a reader sleeps between two looks at a read that is under way."""

_IDLE_US = 1_000_000  # The progress thread sleeps for so long, unless UCX has an event for it.
# The second setting lets UCX's shared memory report a peer's death, which NIXL demands of a transport.
_UCX_CONFIG = "TLS=^tcp,MM_ERROR_HANDLING=y"

_starting = threading.Lock()


class ReadError(RemoteError):
    """A read of another process's memory has failed."""


class Contact(Message):
    """How to reach an agent. Whoever has this can read and write the agent's memory."""

    metadata: str = Field(repr=False, pattern="^([0-9a-f]{2})+$")
    gpu: int | None  # The index of the memory's GPU in the agent's process, or None for host memory.


def is_wanted(settings: Settings) -> bool:
    """Whether this process is to try NIXL: if it is told to, or else if it has both NIXL and an RDMA card."""
    if settings.transport != "auto":
        return settings.transport == "nixl"
    return bool(rdma_cards(settings) and find_spec("nixl"))


def go_on_without(error: Exception, required: bool) -> None:
    """Raises NIXL's `error` if the user has `required` NIXL. Otherwise the caller goes on over ZeroMQ."""
    if required:
        raise error
    logger.warning("going on over ZeroMQ: %s", error)


@cache
def _bindings() -> Any:
    # Importing NIXL configures logging anew, which would close the handlers of the user's own logs.
    with patch("logging.config.dictConfig"), patch("logging.raiseExceptions", logging.raiseExceptions):
        try:
            return import_module("nixl._bindings")
        except ImportError as error:
            raise ResourceError(f"cannot load NIXL ({error}): install the p2p extra") from error


def without_tcp(transports: str) -> str:
    """A value of `UCX_TLS` that allows the same transports, except TCP."""
    names = [name.strip() for name in transports.split(",")]
    if transports.startswith("^"):
        return ",".join([*names, "tcp"])
    kept = [name for name in names if name.removeprefix("\\").partition(":")[0] != "tcp"]
    return ",".join(kept) if any(kept) and "all" not in kept else "^tcp"


@contextmanager
def _environment_without_tcp() -> Iterator[None]:
    """`UCX_TLS` overrides an agent's own settings. It is put back, since an engine's own NIXL may need it."""
    if (given := os.environ.get("UCX_TLS")) is not None:
        os.environ["UCX_TLS"] = without_tcp(given)
    try:
        yield
    finally:
        if given is not None:
            os.environ["UCX_TLS"] = given


class Agent:
    """Lets other agents read some memory, and reads theirs into it. One thread at a time uses it.

    NIXL can neither cancel a read nor revoke one peer's access. So an agent has the same memory for all its life, and
    closing the agent does both. The memory must stay allocated until then.
    """

    def __init__(self, memories: Sequence[Tensor], position: int = 0, neighbours: int = 1) -> None:
        """`memories` are runs of bytes on one device.

        For GPU memory UCX picks the nearest card. Host memory is equally near to several, so the `neighbours` that
        share a host divide the cards, each by its `position`.
        """
        self._memories, self._gpu = memories, memories[0].device.index
        self._peers: dict[Contact, bytes] = {}  # NIXL's name for each.
        self._reads: dict[Read, Contact] = {}
        self._agent: Any = None
        cards = rdma_cards(Settings.read())
        cards = share_of(cards, position, neighbours) if self._gpu is None else cards
        with _starting:
            nixl = _bindings()
        try:
            with nullcontext() if self._gpu is None else torch.cuda.device(self._gpu):
                self._start(nixl, cards)
        except Exception as error:
            self._agent = None
            what = f"{sum(map(len, memories)):,} bytes on {memories[0].device}"
            raise ResourceError(f"NIXL cannot share {what} through {cards or 'shared memory'}: {error}") from None

    def _start(self, nixl: Any, cards: list[str]) -> None:
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay, config.syncMode = True, _IDLE_US, nixl.NIXL_THREAD_SYNC_STRICT
        self._agent = nixl.nixlAgent(f"checkpoint-engine-{secrets.token_hex(8)}", config)
        options = {"engine_config": _UCX_CONFIG} | ({"device_list": ", ".join(cards)} if cards else {})
        with _starting, _environment_without_tcp():
            self._agent.createBackend("UCX", options)
        regions = [(memory.data_ptr(), len(memory), self._gpu or 0, "") for memory in self._memories]
        self._agent.registerMem(nixl.nixlRegDList(_memory_type(self._gpu), regions), [])
        self.contact = Contact(metadata=self._agent.getLocalMD().hex(), gpu=self._gpu)

    def prepare(self, peer: Contact, sources: Ints, targets: Ints, nbytes: Ints) -> "Read":
        """A read of runs of bytes, from addresses in a peer's memory to addresses in this agent's."""
        nixl = _bindings()

        def runs(addresses: Ints, gpu: int | None) -> Any:
            table = np.column_stack([addresses, nbytes, np.full(len(nbytes), gpu or 0)]).astype(np.uint64)
            return nixl.nixlXferDList(_memory_type(gpu), table)

        try:
            if peer not in self._peers:
                self._peers[peer] = self._agent.loadRemoteMD(bytes.fromhex(peer.metadata))
            sides = runs(targets, self._gpu), runs(sources, peer.gpu)
            read = Read(self, self._agent.createXferReq(nixl.NIXL_READ, *sides, self._peers[peer], b"", []))
        except Exception as error:
            raise ReadError(f"NIXL cannot reach its memory: {error}") from None
        self._reads[read] = peer
        return read

    def forget(self, kept: Collection[Contact] = ()) -> None:
        """Release the reads from all peers but the `kept` ones. A read that is under way may still write."""
        if not (others := self._peers.keys() - set(kept)):
            return
        for read in [read for read, peer in self._reads.items() if peer in others]:
            read.release()
        for peer in others:
            with suppress(Exception):  # NIXL has already forgotten a peer that died.
                self._agent.invalidateRemoteMD(self._peers[peer])
            del self._peers[peer]

    def close(self) -> None:
        """Afterwards no read touches the memory, whether it is this agent's or a peer's."""
        self.forget()
        self._agent, self._memories = None, ()


class Read:
    """A prepared read. It can be started again whenever it is done. Its methods raise `ReadError`."""

    def __init__(self, owner: Agent, handle: int) -> None:
        self._owner, self._handle = owner, handle
        self._done = True

    def start(self) -> None:
        """Start the read. Over shared memory, this call does the whole copy."""
        self._advance("postXferReq", b"")

    def is_done(self) -> bool:
        if not self._done:
            self._advance("getXferStatus")
        return self._done

    def _advance(self, method: str, *more: bytes) -> None:
        """No variable here holds NIXL's agent: an error's traceback would then keep it from being closed."""
        try:
            self._done = getattr(self._owner._agent, method)(self._handle, *more) == _bindings().NIXL_SUCCESS
        except Exception as error:
            raise ReadError(f"NIXL could not read its memory: {error}") from None

    def release(self) -> None:
        if self._owner._reads.pop(self, None) is not None:
            with suppress(Exception):  # NIXL refuses to release a read that it cannot cancel.
                self._owner._agent.releaseXferReq(self._handle)


def _memory_type(gpu: int | None) -> Any:
    return _bindings().DRAM_SEG if gpu is None else _bindings().VRAM_SEG
