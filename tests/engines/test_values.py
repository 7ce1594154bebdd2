"""Values that an engine cannot take are refused before its pause: at its first update, and at steady ones."""

from contextlib import closing
from math import nan
from unittest.mock import patch
from urllib.parse import urlsplit

import pytest
import torch

from checkpoint_engine import Piece
from checkpoint_engine.cli import main
from checkpoint_engine.devices.cpu import CpuDevice
from checkpoint_engine.errors import MismatchError, SourceError
from tests.support.actors import wait_until
from tests.support.files import write_folder
from tests.support.stand_ins import Fp8Vllm, client_of
from tests.support.tensors import fingerprints, noise

UNTIED = r"'embed' and 'head' are tied in the engine.*to_empty.*tie_weights.*tie_word_embeddings=false"


def refused(server, kind, cause, attempt):
    """The engine is not even paused."""
    pauses, served = sum("pause" in route for route in server.routes if route != "is_paused"), len(server.served)
    with pytest.raises(kind, match=cause):
        attempt()
    assert sum("pause" in route for route in server.routes if route != "is_paused") == pauses
    assert (len(server.served), server.paused) == (served, False)


def weights(w=1.0, kept=1.0):
    return {"w": torch.full((8, 6), w), "kept": torch.full((2, 2), kept), "mask": torch.full((3, 3), -1e9).triu(1)}


@pytest.mark.slow
@pytest.mark.parametrize("keep", [0, 2])
def test_values_too_large_for_a_float16_engine(ps, vllm, keep):
    engine = client_of(server := vllm())
    server.float16 = ["w", "mask"]
    for step in range(2):
        cause = r"above 65504 in 'w', .*bfloat16"
        refused(server, MismatchError, cause, lambda: ps.publish("x", weights(w=-7e4), engine, keep=keep))
        ps.publish(f"step-{step}", weights(w=65504, kept=7e4), engine, keep=keep)
        assert server.weights == [fingerprints(weights(w=65504, kept=7e4))]
    ps.publish("meant", weights(w=7e4), engine, check_finite=False)
    assert server.weights == [fingerprints(weights(w=7e4))]
    refused(server, MismatchError, "above 65504", lambda: ps.update("meant", engine))
    refused(server, MismatchError, "above 65504", lambda: ps.publish_async("x", weights(w=7e4), engine).result())


def is_connected(ps):
    """Whether the rank can still reach any worker. A stand-in's connections close a moment after it does."""
    listener, connections = ps._runtime.resources.listener, ps._runtime.publisher._history._connections
    with listener._in_use:
        return any(listener.reaches(*end) for ends in connections.values() for end in ends)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_what_an_engine_needed_is_forgotten_when_it_restarts(ps, request, kind):
    start = request.getfixturevalue(kind)
    engine = client_of(server := start())
    server.float16 = ["w"]
    ps.publish("a", weights(), engine)
    server.close()
    wait_until(lambda: not is_connected(ps))
    server = start(port=urlsplit(server.url).port)
    ps.publish("b", weights(w=7e4), engine)
    assert server.weights == [fingerprints(weights(w=7e4))]


def test_a_nan_is_found_before_it_is_quantised(ps):
    with closing(Fp8Vllm()) as server:
        engine = client_of(server)
        refused(server, SourceError, "'w' has 48 NaN", lambda: ps.publish("a", weights(w=nan), engine))
        ps.publish("a", weights(), engine)
        assert "w_scale" in server.weights[0]


def test_the_command_can_let_a_nan_through(tmp_path, vllm):
    server, folder = vllm(), write_folder(tmp_path / "m", weights(w=nan))
    flags = ["update", f"--checkpoint-path={folder}", f"--endpoint={server.url}", "--device=cpu"]
    assert (main(flags), server.served) == (1, [])
    assert (main([*flags, "--no-check-finite"]), server.served) == (0, [[fingerprints(weights(w=nan))]])


def tying(server):
    """Its workers take no bytes of the head, as those of a tied engine do."""
    server.tied, server.wants = (("embed", "head"),), [{"embed": None}] * len(server.wants)
    return client_of(server)


@pytest.mark.parametrize("keep", [0, 2])
def test_a_head_that_the_trainer_has_untied(ps, vllm, keep):
    engine, embed = tying(server := vllm()), noise((9, 4))
    for step in range(2):
        untied = {"embed": embed, "head": noise((9, 4), seed=1)}
        refused(server, MismatchError, UNTIED, lambda: ps.publish("x", untied, engine, keep=keep))  # noqa: B023
        ps.publish(f"step-{step}", {"embed": embed, "head": embed.clone()}, engine, keep=keep)
        assert server.weights == [fingerprints({"embed": embed})]


@pytest.mark.slow
@pytest.mark.parametrize("keep", [0, 2])
def test_tied_tensors_of_two_dtypes_or_shapes(ps, vllm, keep):
    engine, embed = tying(server := vllm()), torch.randn(9, 4)
    for step, head in enumerate([embed.bfloat16(), embed.double(), torch.cat([embed, torch.zeros(3, 4)])]):
        ps.publish(f"step-{step}", {"embed": embed, "head": head}, engine, keep=keep)
        head[8, 3] += 1
        refused(server, MismatchError, UNTIED, lambda: ps.publish("x", {"embed": embed, "head": head}, engine))  # noqa: B023
    assert len(server.served) == 3


def test_an_iterator_that_reuses_its_memory_ties_nothing(ps, vllm):
    engine, buffer = tying(server := vllm()), torch.zeros(9, 4)
    pairs = ((name, buffer.add_(1)) for name in ("embed", "head"))
    refused(server, MismatchError, UNTIED, lambda: ps.publish("x", pairs, engine))


def test_tied_tensors_on_many_ranks(four, vllm):
    engine = tying(server := vllm(2))

    def publish(state, name, head):
        """Returns how often this rank has hashed."""
        embed = noise((8, 12))
        rows = Piece(embed[2 * state.rank :][:2], (2 * state.rank, 0), embed.shape)
        columns = Piece(embed[:, 3 * state.rank :][:, :3].clone(), (0, 3 * state.rank), embed.shape)
        columns.tensor[0, 0] += head == "differs" and state.rank == 3
        with patch.object(CpuDevice, "digests", autospec=True, side_effect=CpuDevice.digests) as hashing:
            state.ps.publish(name, {"embed": rows, "head": rows if head == "tied" else columns}, engine)
        return hashing.call_count

    assert four.each(publish, "tied", "tied") == [0] * 4
    assert four.each(publish, "equal", "equal") == [2] * 4
    refused(server, MismatchError, UNTIED, lambda: four.each(publish, "x", "differs"))
    assert server.weights == [fingerprints({"embed": noise((8, 12))})] * 2


def test_one_ranks_values_stop_all_ranks(four, vllm):
    engine = client_of(server := vllm(2))
    server.float16 = ["3"]

    def publish(state, name, value):
        state.ps.publish(name, {str(state.rank): torch.full((2,), value if state.rank == 3 else 1.0)}, engine)

    four.each(publish, "sound", 1.0)
    assert {type(error) for error in four.errors(publish, "x", nan)} == {SourceError}
    assert {type(error) for error in four.errors(publish, "x", 7e4)} == {MismatchError}
    assert server.routes.count("pause") == 1
