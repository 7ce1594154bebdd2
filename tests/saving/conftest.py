import pytest

from checkpoint_engine.saving import writer_process as handle


@pytest.fixture
def boot(monkeypatch):
    """Call it with code that writers of this process run first."""
    usual = handle._BOOT
    return lambda code: monkeypatch.setattr(handle, "_BOOT", code + usual)
