from contextlib import closing

import pytest

from tests.sglang.servers import launcher_in


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    with closing(launcher_in(tmp_path_factory.mktemp("launcher"))) as launcher:
        yield launcher
