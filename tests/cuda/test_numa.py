"""An arena prefers the NUMA node of its device."""

import logging
from contextlib import closing
from pathlib import Path

import pytest

from checkpoint_engine.devices import numa
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.devices.cuda import CudaDevice
from checkpoint_engine.store.segments import Arena


def arena_near(node):
    device = CpuDevice()
    device.numa_node = lambda: node
    return closing(Arena(device))


def policy(memory):
    lines = map(str.split, Path("/proc/self/numa_maps").read_text().splitlines())
    return next(line[1] for line in lines if int(line[0], 16) == memory.data_ptr())


def test_an_arena_keeps_its_preference_as_it_grows(caplog):
    caplog.set_level(logging.DEBUG, numa.__name__)
    with arena_near(0) as arena:
        for nbytes in (1 << 12, 1 << 20):
            arena.reserve(nbytes)
            if "not permitted" in caplog.text or "not implemented" in caplog.text:
                pytest.skip("this system allows no memory policies")
            assert policy(arena.memory) == "prefer:0"


def test_a_node_that_cannot_be_used_is_no_error():
    with arena_near(1000) as arena:
        arena.reserve(4096)
        assert arena.memory.fill_(1).sum() == 4096


def test_a_gpus_node_is_found_by_its_pci_address(rig, tmp_path):
    def find(state):
        numa.PCI_DEVICES = tmp_path
        return CudaDevice(1).numa_node()

    process, node = rig.process(), tmp_path / "ffff:a1:00.0/numa_node"
    assert process.run(find) is None
    node.parent.mkdir()
    for text, expected in (("3\n", 3), ("-1\n", None)):
        node.write_text(text)
        assert process.run(find) == expected
