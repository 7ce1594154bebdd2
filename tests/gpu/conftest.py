from contextlib import ExitStack, closing

import pytest

from tests import cuda_stub
from tests.gpu.remote import GpuVllm, held
from tests.support.actors import wait_until
from tests.support.gpu_rig import Rig


@pytest.fixture(params=[pytest.param("stub" if cuda_stub.ACTIVE else "card", marks=pytest.mark.gpu)])
def rig(actors, tmp_path_factory):
    """One GPU: a real one, or the stub's under scripts/cuda_stub.sh. Its parameter marks each test, and says which."""
    rig = Rig(actors, tmp_path_factory.mktemp("rig"))
    yield rig
    rig.finish()


@pytest.fixture
def vllm(rig):
    """Call it with the workers' GPUs. Afterwards the trainers go, and workers must let go of all by themselves."""
    servers = []
    with ExitStack() as stack:
        yield (
            lambda *gpus, env=None: servers.append(stack.enter_context(closing(GpuVllm(rig, gpus, env)))) or servers[-1]
        )
    for rank in rig.ranks():
        rank.run(lambda state: state.ps.close())
    for server in servers:
        server.each(lambda state: wait_until(lambda: not any(held(state).values()), "the worker to let go"))
        assert server.each(lambda state: cuda_stub.contexts()) == [{gpu} for gpu in server.gpus]
