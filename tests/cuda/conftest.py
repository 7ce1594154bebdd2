import pytest

from tests import cuda_stub
from tests.support.gpu_rig import Rig


@pytest.fixture(params=[pytest.param("stub", marks=[pytest.mark.gpu, cuda_stub.required])])
def rig(actors, tmp_path_factory):
    """The stub's two GPUs. What one real GPU can also show is tested in tests/gpu."""
    rig = Rig(actors, tmp_path_factory.mktemp("rig"))
    yield rig
    rig.finish()
