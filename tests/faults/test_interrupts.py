"""Ctrl-C on one rank, at the seams between the inner calls of `publish`."""

import signal
from contextlib import closing
from unittest.mock import patch

import pytest

from checkpoint_engine import VllmEngine, errors
from checkpoint_engine.cluster.call import Call
from tests.support.jobs import load
from tests.support.stand_ins import Vllm
from tests.support.tensors import fingerprints, model

WHOLE = fingerprints({**model(0, prefix="r0."), **model(1, prefix="r1.")})


def publish(state, name, target, interrupted_round=None):
    """The interrupt comes when the other rank has all that it needs from that round."""
    take_round, rounds = Call._take_round, []

    def counting(call):
        rounds.append(None)
        if len(rounds) == interrupted_round and state.rank == 1:
            signal.raise_signal(signal.SIGINT)
        return take_round(call)

    def req_func(paths):
        assert state.worker.run(lambda _, address: load(address), paths[state.rank][1]) == WHOLE

    with patch.object(Call, "_take_round", counting):
        state.ps.publish(name, model(state.rank, prefix=f"r{state.rank}."), target or req_func, timeout=30)
    return len(rounds)


@pytest.mark.slow
@pytest.mark.parametrize("with_engine", [False, True])
def test_after_any_round(job, with_engine):
    pair = job(2)
    with closing(Vllm(2)) as server:
        target = VllmEngine(server.url) if with_engine else None
        pair.each(publish, "first", target)
        for number in range(1, pair.each(publish, "second", target)[1] + 1):
            other, own = pair.errors(publish, f"interrupted {number}", target, number)
            assert isinstance(own, KeyboardInterrupt)
            assert other is None or (type(other) is errors.RemoteError and "KeyboardInterrupt" in str(other)), other
            if other is None:  # Its half must not be gathered alone.
                assert all(pair.errors(lambda state, n=number: state.ps.gather_metas(f"interrupted {n}")))
            pair.each(publish, f"after {number}", target)
        assert all(weights == [WHOLE, WHOLE] for weights in server.served)
