"""Run under torchrun: each rank has thousands of tensors, in overlapping parts, in three kinds of place."""

import os
import random
import sys
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import save_file

from checkpoint_engine import distributed
from checkpoint_engine.ps import ParameterServer
from tests.support.actors import Actors
from tests.support.jobs import load
from tests.support.tensors import fingerprints, noise

DTYPES = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float32]


def tensors_of(rank):
    rng = random.Random(rank)
    return {
        f"rank{rank}.layer{index}": noise(
            [rng.randint(1, 40) for _ in range(rng.randint(1, 2))], rng.choice(DTYPES), index + rank
        )
        for index in range(3000)
    }


def main(disk, shm):
    ps = ParameterServer(auto_pg=True, device="cpu")
    items = list(tensors_of(ps.rank).items())
    files = [Path(shm, f"{ps.rank}.safetensors"), Path(disk, f"{ps.rank}.safetensors")]
    save_file(dict(items[:1200]), files[0])
    save_file(dict(items[1000:2200]), files[1])
    ps.register_checkpoint("a", files=files, named_tensors=dict(items[2000:] + items[:100]))
    ps.init_process_group()
    distributed.barrier()
    ps.gather_metas("a")
    expected = fingerprints(pair for rank in range(ps.world_size) for pair in tensors_of(rank).items())
    with closing(Actors()) as actors:
        worker, got = actors.start(), []
        for route in ("direct", "streamed"):
            os.environ["PS_ROUTE"] = route
            report = ps.update("a", lambda paths: got.append(worker.run(lambda _, a: load(a), paths[ps.rank][1])))
            exact = got.pop() == expected
            Path(disk, f"{ps.rank} {report.route} {len(expected)} {exact}").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
