"""Run under torchrun: the first attempt dies while rank 0 waits for rank 1, and the second attempt meets."""

import os
import sys
from pathlib import Path

import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401

from checkpoint_engine import ParameterServer
from checkpoint_engine.cluster.announcement import KEY


def main(folder):
    store, rank, world_size = next(dist.rendezvous("env://"))
    # Unlike gloo, the fake backend leaves no keys of its own in the agent's store.
    dist.init_process_group("fake", store=store, rank=rank, world_size=world_size)
    store, attempt = dist.distributed_c10d._get_default_store(), os.environ["TORCHELASTIC_RESTART_COUNT"]
    if attempt == "0" and rank == 1:
        store.wait([KEY])
        os._exit(1)
    if attempt == "1" and rank == 0:
        assert store.get(KEY), "the first attempt's announcement is still there"
    with ParameterServer(device="cpu", timeout=60) as ps:
        Path(folder, f"rank {ps.rank} of {ps.world_size} in attempt {attempt}").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
