"""Metas in files and behind URLs."""

import json
import pickle
from pathlib import Path

import pytest

from checkpoint_engine.errors import ProtocolError, UsageError
from checkpoint_engine.replication.metas import Metas, NoMetasError, read_metas, write_metas
from tests.replication.steps import offer
from tests.support.jobs import delivered
from tests.support.tensors import fingerprints, model

FIXTURE = Path(__file__).parent / "fixtures/metas-1.json"
METAS = json.loads(FIXTURE.read_text())


def test_metas_of_format_1_still_open(ps):
    ps.load_metas(read_metas(FIXTURE))
    assert ps.get_metas() == METAS
    assert METAS["secret"] not in repr(Metas.parse(METAS))


def test_a_file_is_private_and_replaced_whole(tmp_path):
    path = tmp_path / "metas.json"
    path.write_text("old")
    path.chmod(0o644)
    with path.open() as reader:
        write_metas(path, METAS)
        assert reader.read() == "old"
    assert (path.stat().st_mode & 0o777, read_metas(path)) == (0o600, METAS)
    (tmp_path / "folder").mkdir()
    with pytest.raises(UsageError, match="cannot write"):
        write_metas(tmp_path / "folder", METAS)
    assert sorted(entry.name for entry in tmp_path.iterdir()) == ["folder", "metas.json"]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({0: []}, "not metas"),
        (None, "not metas"),
        ({**METAS, "checkpoint_engine_metas": 2}, "format 2"),
        ({**METAS, "ranks": ["ipc://@name"]}, "ranks"),
        ({**METAS, "ranks": [None]}, "no rank"),
        ({**METAS, "secret": [METAS["secret"]]}, "secret"),
    ],
)
def test_other_things_are_not_loaded(ps, bad, message):
    with pytest.raises(UsageError, match=message) as caught:
        ps.load_metas(bad)
    assert METAS["secret"] not in str(caught.value)


def test_an_absent_file_and_a_pickle_are_refused(tmp_path):
    with pytest.raises(NoMetasError):
        read_metas(tmp_path / "metas")
    (tmp_path / "metas").write_bytes(pickle.dumps(METAS))
    with pytest.raises(ProtocolError, match="pickle"):
        read_metas(tmp_path / "metas")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", "/", "/v1/metas"])
def test_a_fetch_takes_either_url_of_a_service(service, source, ps, suffix):
    service.metas = offer(source, "a", model())
    ps.fetch("a", service.url + suffix)
    assert delivered(ps, "a") == fingerprints(model())


def test_a_service_with_a_token_or_without_metas(service, monkeypatch):
    with pytest.raises(NoMetasError, match="404") as caught:
        read_metas(service.url.replace("//", "//user:hunter2@"))
    assert "hunter2" not in str(caught.value)
    service.metas, service.token = METAS, "sesame"
    with pytest.raises(UsageError, match="PS_SERVICE_TOKEN"):
        read_metas(service.url)
    assert read_metas(service.url, {"authorization": "Bearer sesame"}) == METAS
    monkeypatch.setenv("PS_SERVICE_TOKEN", "sesame")
    assert read_metas(service.url) == METAS
