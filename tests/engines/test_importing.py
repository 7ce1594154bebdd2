"""The hook with which verl's plug-in registers its trainer only where verl's trainers are imported."""

import sys
from importlib import import_module
from importlib.util import find_spec

import pytest

from checkpoint_engine.base.importing import import_after


@pytest.mark.parametrize("first", ["hook", "trigger", "follower"])
def test_the_follower_runs_once_after_the_trigger(tmp_path, monkeypatch, first):
    trigger, follower = f"trigger_after_{first}", f"follower_after_{first}"
    (tmp_path / f"{trigger}.py").write_text("registry = []")
    (tmp_path / f"{follower}.py").write_text(f"from {trigger} import registry\nregistry.append('ours')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    if first == "trigger":
        import_module(trigger)
    import_after(trigger, follower)
    assert find_spec(trigger) is not None
    assert (follower in sys.modules) == (first == "trigger")
    if first == "follower":
        import_module(follower)
    assert import_module(trigger).registry == ["ours"]


def test_a_follower_that_fails_is_logged_and_leaves_the_trigger_usable(tmp_path, monkeypatch, caplog):
    (tmp_path / "later_release.py").write_text("renamed = 1")
    (tmp_path / "outdated.py").write_text("from later_release import registry")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    import_after("later_release", "outdated")
    assert import_module("later_release").renamed == 1
    assert "outdated cannot be imported" in caplog.text
