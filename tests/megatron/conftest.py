from tests.megatron import models  # isort: skip

from contextlib import closing
from functools import cache

import pytest

from tests.megatron.ranks import Ranks


@pytest.fixture(scope="session")
def four():
    with closing(Ranks(4)) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Call it with a family and changes to its config. It gives the folder."""

    @cache
    def folder_of(family, **changes):
        models.write(folder := tmp_path_factory.mktemp(family), family, **changes)
        return str(folder)

    return folder_of
