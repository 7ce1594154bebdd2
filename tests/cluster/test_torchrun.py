import socket
import subprocess
import sys

import pytest

from tests.support.jobs import free_port


@pytest.mark.slow
def test_every_worker_gets_every_ranks_tensors(tmp_path, shm):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = ["-m", "tests.cluster.torchrun_program", tmp_path, shm]
    subprocess.run([sys.executable, *launch, f"--master-port={free_port(2)}", *program], check=True)
    results = sorted(path.name for path in tmp_path.iterdir() if not path.suffix)
    assert results == [f"{rank} {route} 6000 True" for rank in (0, 1) for route in ("direct", "streamed")]


@pytest.mark.slow
def test_restarted_ranks_meet_while_the_next_port_is_taken(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "--max-restarts=1"]
    program, port = ["-m", "tests.cluster.torchrun_restart_program", tmp_path], free_port(2)
    with socket.create_server(("127.0.0.1", port + 1)):
        subprocess.run([sys.executable, *launch, f"--master-port={port}", *program], check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == [f"rank {rank} of 2 in attempt 1" for rank in (0, 1)]
