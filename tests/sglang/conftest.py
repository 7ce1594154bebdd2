from contextlib import closing

import pytest

from tests.sglang.servers import Launcher


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    with closing(Launcher(tmp_path_factory.mktemp("launcher"))) as launcher:
        yield launcher
