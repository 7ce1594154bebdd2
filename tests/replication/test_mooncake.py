"""Mooncake on cards that are not here: a stand-in for its engine reads within this process, and fails on request."""

import ctypes
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from checkpoint_engine.errors import CheckpointEngineError
from checkpoint_engine.replication import mooncake
from checkpoint_engine.replication.block_layout import BATCH_BYTES
from tests.replication.steps import is_blank, offer
from tests.support.jobs import delivered
from tests.support.tensors import fingerprints, noise

TENSORS = {f"w{n}": noise((BATCH_BYTES,), torch.uint8, n) for n in range(5)}  # More batches than are asked at once.
FAULTS = ["source's registration", "joiner's registration", "later reads"]


class Engine:
    """Stands for both jobs' engines."""

    def __init__(self):
        self.fault, self.protocols, self.reads = None, [], 0

    def initialize(self, address, handshake, protocol, cards):
        self.protocols.append(protocol)

    def get_rpc_port(self):
        return 1

    def register_memory(self, address, nbytes):
        side = "source" if "serve-blocks" in threading.current_thread().name else "joiner"
        return -1 if self.fault == f"{side}'s registration" else 0

    def unregister_memory(self, address):
        return 0

    def batch_transfer_sync_read(self, session, places, addresses, lengths):
        self.reads += 1
        if self.fault == "later reads" and self.reads > 1:
            return -1
        for copy in zip(places, addresses, lengths, strict=True):
            ctypes.memmove(*copy)
        return 0


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    """The file that tells who made the machine's one card."""
    path = tmp_path / "card/device/vendor"
    path.parent.mkdir(parents=True)
    path.write_text("0x15b3\n")
    monkeypatch.setattr(mooncake, "CARDS", tmp_path)
    monkeypatch.delenv("NCCL_IB_HCA", raising=False)
    return path


@pytest.fixture
def engine(vendor, monkeypatch):
    engine = Engine()
    monkeypatch.setitem(sys.modules, "mooncake.engine", SimpleNamespace(TransferEngine=lambda: engine))
    monkeypatch.setattr(mooncake, "find_spec", lambda name: True)
    monkeypatch.setenv("PS_TRANSPORT", "auto")
    return engine


@pytest.mark.parametrize(("maker", "protocol"), [("0x15b3", "rdma"), ("0x1d0f", "efa")])
def test_the_protocol_follows_the_card(source, ps, engine, vendor, maker, protocol):
    vendor.write_text(f"{maker}\n")
    assert ps.fetch("a", offer(source, "a", TENSORS)).transport == "mooncake"
    assert engine.protocols == [protocol] * 2


@pytest.mark.parametrize("fault", FAULTS)
def test_auto_goes_on_over_zeromq(source, ps, engine, fault, caplog):
    engine.fault = fault
    report = ps.fetch("a", offer(source, "a", TENSORS))
    assert delivered(ps, "a") == fingerprints(TENSORS)
    assert report.whole_bytes == report.total_bytes
    assert caplog.text.count("going on over ZeroMQ") == 1
    assert engine.reads == (1 + mooncake._TRIES if fault == "later reads" else 0)


@pytest.mark.parametrize("fault", FAULTS)
def test_mooncake_that_was_asked_for_has_no_fallback(source, ps, engine, fault, monkeypatch):
    engine.fault = fault
    monkeypatch.setenv("PS_TRANSPORT", "mooncake")
    with pytest.raises(CheckpointEngineError, match=r"Mooncake (cannot register|could not read)"):
        ps.fetch("a", offer(source, "a", TENSORS))
    assert is_blank(ps)
