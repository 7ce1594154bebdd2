"""The plug-in's hooks in a release of SGLang that they do not fit."""

from importlib import import_module

import pytest

from checkpoint_engine.base.importing import import_after

PART = """
from checkpoint_engine.engines.sglang.hooking import around
from {release} import Scheduler

around(Scheduler, "first")(lambda original, scheduler: "hooked")
around(Scheduler, "second")(lambda original, scheduler, request: "hooked")
"""
RELEASE = """
class Scheduler:
    def first(self): return "own"
    def {second}: return "own"
"""


@pytest.mark.parametrize(
    ("release", "second", "answer"),
    [
        ("as_known", "second(self, request)", "hooked"),
        ("with_another_name", "renamed(self, request)", "own"),
        ("with_another_argument", "second(self, request, more)", "own"),
        ("with_an_option", "second(self, request, *, more=None)", "own"),
    ],
)
def test_a_modules_hooks_take_effect_together_or_not_at_all(tmp_path, monkeypatch, release, second, answer):
    (tmp_path / f"{release}.py").write_text(RELEASE.format(second=second))
    (tmp_path / f"part_{release}.py").write_text(PART.format(release=release))
    monkeypatch.syspath_prepend(tmp_path)
    scheduler = import_module(release).Scheduler()
    import_after(release, f"part_{release}")
    assert scheduler.first() == answer
