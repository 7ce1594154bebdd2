import pytest

from tests.cuda.fake.machine import Machine
from tests.gpu.rig import Rig


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def rig(request, actors, tmp_path_factory):
    """Each test here runs twice: against the fake driver, and on a GPU if there is one."""
    rig = Rig(actors, Machine(tmp_path_factory.mktemp("gpus")) if request.param == "fake" else None)
    yield rig
    rig.finish()
