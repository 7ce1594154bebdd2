"""NaN and infinities are refused by tensor, wherever the values lie; and an optimiser's step is noticed."""

import re
from math import inf, nan
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from checkpoint_engine import Piece, update_weights_from_ipc
from checkpoint_engine.devices import screening
from checkpoint_engine.devices.screening import HostScreen, Screen, can_be_nan
from checkpoint_engine.errors import SourceError
from checkpoint_engine.layout import dtypes
from checkpoint_engine.sources.memory import writes
from checkpoint_engine.sources.memory.computed import Computed, read
from checkpoint_engine.sources.memory.stacks import Stack
from checkpoint_engine.store import checkpoint
from tests.support.jobs import delivered, load
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise

FLOATS = [dtype for dtype in ALL_DTYPES if can_be_nan(dtype)]


def published(ps, source, **options):
    got = {}
    ps.publish("a", source, lambda paths: got.update(load(paths[0][1])), **{"keep": 2} | options)
    ps.unregister_checkpoint("a")
    return got


def flaws(ps, source, **options):
    """What the refusal says of each tensor. No worker may have been called."""
    with pytest.raises(SourceError, match=r"not finite.*check_finite=False") as raised:
        ps.publish("a", source, lambda paths: pytest.fail("the worker was called"), **options)
    return dict(re.findall(r"'([^']+)' has (\d+ NaN|\d+ infinite)", str(raised.value)))


def spoilt(tensor, value, at=-1):
    tensor = tensor.clone()
    tensor.view(-1)[at] = value
    return tensor


@pytest.mark.parametrize("dtype", [dtype for dtype in FLOATS if dtype.itemsize <= 2], ids=str)
def test_screening_misses_no_bit_pattern(dtype):
    """Each pattern lies among small values of both signs, in a piece of its own."""
    integer = torch.uint8 if dtype.itemsize == 1 else torch.int16
    patterns = torch.arange(1 << 8 * dtype.itemsize).to(integer)
    around = torch.tensor([-0.5, 0.5]).to(dtype).view(integer)
    pieces = torch.stack([around[0].expand_as(patterns), patterns, around[1].expand_as(patterns)], 1).view(dtype)
    expected = np.flatnonzero(~(patterns.view(dtype).double().abs() <= 65504)).tolist()
    count, nbytes = len(pieces), 3 * dtype.itemsize
    columns = np.full(count, dtypes.CODE[dtype]), np.arange(count) * nbytes, np.full(count, nbytes)
    assert HostScreen(pieces.view(torch.uint8).view(-1), *columns).suspects(int).tolist() == expected
    screen, rows = Screen(), range(0, count, 1 if count == 256 else 127)
    for row in rows:
        screen.add(row, pieces[row], dtype)
    assert screen.suspects().tolist() == [row for row in expected if row in rows]


def test_screening_reads_only_the_pieces_of_a_segment(monkeypatch):
    """The gaps are NaN in every dtype. Pieces are not aligned, span several blocks, and reach the segment's end."""
    monkeypatch.setattr(screening, "CACHED_BYTES", 64)
    pieces = [noise((50,), dtype) for dtype in ALL_DTYPES * 3]
    pieces = [torch.ones(50).to(p.dtype) if "e8m0" in str(p.dtype) else p for p in pieces]  # Its noise is large.
    bad = [row for row, piece in enumerate(pieces) if can_be_nan(piece.dtype) and row >= len(ALL_DTYPES)]
    for row in bad:
        pieces[row] = spoilt(pieces[row], nan, at=-(row % 2))
    parts = [part for piece in pieces for part in (torch.full((3,), 255, dtype=torch.uint8), piece.view(torch.uint8))]
    nbytes, code = np.array([[piece.nbytes, dtypes.CODE[piece.dtype]] for piece in pieces]).T
    assert HostScreen(torch.cat(parts), code, np.cumsum(nbytes + 3) - nbytes, nbytes).suspects(int).tolist() == bad


def mixed(value):
    """A sound model, and tensors of every size and form that have this value once."""
    large, computed = spoilt(torch.ones(1100, 1000), value), spoilt(torch.ones(30, 20), value)
    bad = {
        "tiny": spoilt(torch.ones(64, 33, dtype=torch.bfloat16), value, at=0),
        "large": large,
        "strided": large[:, 500:].T,
        "computed": Computed(computed, lambda region: 2 * read(computed, region)),
    }
    stack = Stack(["e.0", "e.1", "e.2"], spoilt(torch.ones(3, 5, 5), value, at=30))
    return [*model().items(), *bad.items(), ("e.0", stack)], [*bad, "e.1"]


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("way", ["copied", "cast", "borrowed", "iterated"])
def test_each_flawed_tensor_is_named(ps, way, value):
    pairs, names = mixed(value)
    options = {"cast": {"dtype": torch.bfloat16}, "borrowed": {"keep": 0}}.get(way, {})
    with patch("torch.get_num_threads", return_value=1):  # As under torchrun, where copies stay within the cache.
        found = flaws(ps, iter(pairs) if way == "iterated" else pairs, **options)
    assert found == dict.fromkeys(names, "1 NaN" if value != value else "1 infinite")


def test_a_copy_that_stays_within_the_cache_is_exact(ps):
    tensors = {"large": noise((1100, 1001)), "strided": noise((1100, 1001), seed=1).T}
    names, halves = [f"expert.{n}" for n in range(5)], noise((5, 2, 701, 333), seed=2)[:, 1]
    source = [*tensors.items(), (names[0], Stack(names, halves))]
    with patch("torch.get_num_threads", return_value=1):
        assert published(ps, source) == fingerprints(tensors | dict(zip(names, halves, strict=True)))
        halves[4, -1, -1] = halves[1, 0, 0] = nan
        assert flaws(ps, source) == {"expert.1": "1 NaN", "expert.4": "1 NaN"}


@pytest.mark.parametrize("keep", [0, 2])
def test_every_dtype_that_has_a_nan(ps, keep):
    sound = {f"{dtype} sound": noise((5, 7), dtype) for dtype in ALL_DTYPES}
    for dtype in FLOATS:
        assert flaws(ps, sound | {"w": spoilt(noise((5, 7), dtype), nan)}, keep=keep) == {"w": "1 NaN"}


@pytest.mark.parametrize("in_memory", [False, True], ids=["read", "mapped"])
def test_files(ps, tmp_path, shm, in_memory):
    folder, tensors = shm if in_memory else tmp_path, model() | {"w3": spoilt(torch.ones(4, 4), nan)}
    save_file(tensors, folder / "model.safetensors")
    assert flaws(ps, folder) == flaws(ps, folder / "model.safetensors") == {"w3": "1 NaN"}
    assert published(ps, folder, check_finite=False) == fingerprints(tensors)


@pytest.mark.parametrize("way", ["copied", "borrowed", "file"])
def test_values_are_judged_after_our_own_cast(ps, tmp_path, way):
    mask = torch.full((4, 4), torch.finfo(torch.float32).min).triu(1)
    source = tensors = {"large": spoilt(torch.ones(600, 600), 7e4), "w": spoilt(torch.ones(4, 4), -7e4), "m": mask}
    if way == "file":
        save_file(tensors, source := tmp_path / "a.safetensors")
    options = {"keep": 0 if way == "borrowed" else 2}
    assert flaws(ps, source, dtype=torch.float16, **options) == {"large": "1 infinite", "w": "1 infinite"}
    cast = {name: tensor.bfloat16() for name, tensor in tensors.items()}
    assert published(ps, source, dtype=torch.bfloat16, **options) == fingerprints(cast)


@pytest.mark.parametrize("keep", [0, 2])
def test_constant_infinities_are_no_fault(ps, keep):
    causal, banned = torch.full((4, 4), -inf).triu(1), spoilt(torch.randn(8), -inf)
    constants = {
        "causal": causal,
        "attn.alibi": causal + torch.randn(4, 4),
        "lm_head.bias": banned,
        "gate.e_score_correction_bias": banned,
        "linear_attn.A_log": banned,
        "proj.input_min": torch.tensor(-inf),
        "proj.input_max": torch.tensor(inf),
    }
    assert published(ps, model() | constants, keep=keep) == fingerprints(model() | constants)
    rows = [("causal", Piece(causal[:1, 1:], (0, 1), (1, 4))), ("causal", Piece(causal[:1, :1], (0, 0), (1, 4)))]
    assert published(ps, rows, keep=keep) == fingerprints({"causal": causal[:1]})
    faults = {
        "mask": spoilt(causal, nan),
        "lm_head.bias": -banned,
        "gate_proj.bias": banned,
        "mask_head.weight": spoilt(torch.randn(4, 4), -inf),
        "weight_scale": torch.tensor(-inf),
    }
    assert flaws(ps, constants | faults, keep=keep).keys() == faults.keys()


def test_a_modules_buffers_are_constants_unless_they_follow_the_data(ps):
    module = nn.BatchNorm1d(2)
    module.register_buffer("table", torch.tensor([1.0, inf]))
    assert published(ps, module) == fingerprints(module.state_dict())
    module.running_var[0] = module.weight.data[0] = inf
    assert flaws(ps, module).keys() == {"running_var", "weight"}


def test_update_looks_once_and_only_at_what_it_delivers(ps):
    tensors = model() | {"value_head": torch.tensor([nan])}
    ps.register_checkpoint("a", named_tensors=tensors)
    ps.gather_metas("a")
    with patch.object(checkpoint, "SegmentScreens", wraps=checkpoint.SegmentScreens) as looking:
        assert delivered(ps, "a", check_finite=False) == fingerprints(tensors)
        assert looking.call_count == 0
        with pytest.raises(SourceError, match="'value_head' has 1 NaN"):
            delivered(ps, "a")
        assert delivered(ps, "a", only=list(model())) == fingerprints(model())
    assert looking.call_count == 1


def test_a_refusal_keeps_the_last_sound_checkpoint(ps):
    for keep in (1, 2):
        ps.publish(f"sound-{keep}", model(), lambda paths: load(paths[0][1]), keep=keep)
        flaws(ps, {"w": torch.tensor([nan])}, keep=keep)
        assert delivered(ps, f"sound-{keep}") == fingerprints(model())


def test_publish_async_raises_from_the_call(ps):
    tensors, got = {"w": torch.tensor([nan])}, {}
    with pytest.raises(SourceError, match="'w' has 1 NaN"):
        ps.publish_async("a", tensors, lambda paths: got.update(load(paths[0][1])))
    ps.publish_async("a", tensors, lambda paths: got.update(load(paths[0][1])), check_finite=False).result()
    assert got == fingerprints(tensors)


def trainer():
    """A model with gradients, and a fused optimiser of it."""
    module = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    module(torch.ones(4)).sum().backward()
    return module, torch.optim.AdamW(module.parameters(), fused=True)


def publish_during(ps, source, action):
    hooked = []

    def req_func(paths):
        action()
        update_weights_from_ipc(None, paths[0][1], run=len, post_hook=lambda: hooked.append(True))

    try:
        ps.publish("a", source, req_func, keep=0)
    except SourceError:
        assert not hooked
        raise


def test_a_fused_step_is_noticed_whichever_tensors_it_changes(ps, monkeypatch):
    monkeypatch.setattr(writes, "_SAMPLED_TENSORS", 0)
    monkeypatch.setattr(writes, "_version", lambda tensor: 0)
    module, optimizer = trainer()
    for source in (module, module.state_dict(), {"rows": module[1].weight.data[2:]}):
        with pytest.raises(SourceError, match=r"was written to.*publish_async"):
            publish_during(ps, source, optimizer.step)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["its own", "copies"])
def test_a_step_is_noticed_between_an_iterators_tensors(ps, dtype):
    module, optimizer = trainer()

    def stepping():
        for name, parameter in module.named_parameters():
            yield name, parameter.to(dtype)
            optimizer.step()

    with pytest.raises(SourceError, match=r"'0\.weight' was written to"):
        publish_during(ps, stepping(), list)


def test_a_step_that_torch_does_not_see_is_noticed(ps):
    module = nn.Sequential(*(nn.Linear(4, 4).requires_grad_(layer == 37) for layer in range(100)))
    with pytest.raises(SourceError, match=r"'37\.weight' was written to"):
        publish_during(ps, dict(module.named_parameters()), lambda: module[37].weight.data.add_(1))


def test_another_models_step_and_an_earlier_one_are_no_fault(ps):
    (module, optimizer), (_, of_critic), got = trainer(), trainer(), {}
    optimizer.step()
    ps.publish("a", module, lambda paths: (of_critic.step(), got.update(load(paths[0][1]))), keep=0)
    assert got == fingerprints(module.state_dict())
