from contextlib import ExitStack, closing

import pytest

from tests.support.fixtures import two  # noqa: F401
from tests.vllm.ray_cluster import cluster  # noqa: F401
from tests.vllm.servers import Server


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Starts a server for each list of flags, all at once, and waits for them."""
    with ExitStack() as stack:

        def serve(model, *flag_lists, **env):
            folders = [tmp_path_factory.mktemp("server") for _ in flag_lists]
            servers = [
                stack.enter_context(closing(Server(folder, model, *flags, **env)))
                for folder, flags in zip(folders, flag_lists, strict=True)
            ]
            return [server.wait() for server in servers]

        yield serve
