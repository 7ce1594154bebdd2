import subprocess
import sys

from tests.support.jobs import free_port


def test_every_worker_gets_every_ranks_tensors(tmp_path, shm):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = ["-m", "tests.torchrun_program", tmp_path, shm]
    subprocess.run([sys.executable, *launch, f"--master-port={free_port(2)}", *program], check=True)
    results = sorted(path.name for path in tmp_path.iterdir() if not path.suffix)
    assert results == [f"{rank} {route} 6000 True" for rank in (0, 1) for route in ("direct", "streamed")]
