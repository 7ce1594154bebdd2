import pytest

from tests.cuda.fake.machine import Machine
from tests.gpu.rig import Rig


@pytest.fixture
def rig(actors, tmp_path_factory):
    """Two fake GPUs. What one real GPU can also show is tested in tests/gpu, against both."""
    rig = Rig(actors, Machine(tmp_path_factory.mktemp("gpus")))
    yield rig
    rig.finish()
