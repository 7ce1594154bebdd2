"""The benchmark runs, at a size at which its times mean nothing."""

import pytest

from checkpoint_engine.cli.bench import replication
from checkpoint_engine.cli.bench.measuring import Options


def test_the_codec_is_measured(actors):
    rows = actors.start().run(lambda _: replication._Joiner(Options(scale=0.001, repeats=1)).codec())
    assert {row.name.split()[0] for row in rows if row.value > 0} == {"encode,", "apply,", "working"}


@pytest.mark.slow
def test_every_row_is_measured_and_deltas_grow_with_the_change():
    rows = list(replication.rows(Options(scale=0.001, repeats=1)))
    assert all(row.value > 0 and row.baseline_value > 0 for row in rows)
    assert {row.name.split()[0] for row in rows} == {"encode,", "apply,", "working", "full", "delta,", "a"}
    sizes = [row.ratio for row in rows if row.name.startswith("delta")]
    assert sizes == sorted(set(sizes))
    assert sizes[-1] == 1
