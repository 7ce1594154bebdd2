import pytest

from tests import cuda_stub
from tests.support.gpu_rig import Rig


@pytest.fixture(params=[pytest.param("stub" if cuda_stub.ACTIVE else "card", marks=pytest.mark.gpu)])
def rig(actors, tmp_path_factory):
    """One GPU: a real one, or the stub's under scripts/cuda_stub.sh. Its parameter marks each test, and says which."""
    rig = Rig(actors, tmp_path_factory.mktemp("rig"))
    yield rig
    rig.finish()
