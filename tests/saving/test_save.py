"""What `save` writes, and what it leaves alone."""

import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from checkpoint_engine import Piece, errors
from checkpoint_engine.cli import main
from checkpoint_engine.saving import coordinator
from tests.saving.states import contents, exact, flat, hold, on_disk, pieces, saved, slow, training_state
from tests.support.actors import WAIT_S
from tests.support.files import INDEX, write_folder
from tests.support.jobs import load
from tests.support.round_trips import round_trip
from tests.support.tensors import FILE_DTYPES, fingerprints, model, noise


def test_the_library_reads_every_dtype_from_sharded_files(ps, tmp_path, shm, monkeypatch):
    monkeypatch.setattr(coordinator, "SHARD_BYTES", 300)
    tensors = {f"{dtype} {shape}": noise(shape, dtype) for dtype in FILE_DTYPES for shape in [(3, 5), (0, 2)]}
    tensors |= {'scalar "权重"': torch.tensor(7), "large": noise((1100, 1000))}
    save_file(model(), shm / "mapped.safetensors")
    hold(ps, "a", tensors, files=shm)
    folder = saved(ps, "a", tmp_path / "new" / "my mödel")
    index, got = json.loads((folder / INDEX).read_text()), {}
    files = set(index["weight_map"].values())
    assert len(files) > 3
    assert contents(folder).keys() == {INDEX, *files}
    for file in files:
        got |= load_file(folder / file)
        with safe_open(folder / file, "pt") as opened:
            assert opened.metadata()["checkpoint_engine.version"] == ps.get_metas()["version"]
    assert fingerprints(got) == fingerprints(tensors | model())
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in got.values())
    assert main(["inspect", "--verify", str(folder)]) == 0


@pytest.mark.parametrize("state", [training_state(), slow({}), {"epoch": 3, 'a "key"': {1: {2.5}, "$": b"\xff"}}])
def test_nesting_and_values_come_back(ps, tmp_path, state):
    assert on_disk(saved(ps, hold(ps, "b", state), tmp_path)) == exact(state)
    assert round_trip(ps, files=tmp_path) == flat(state)


@pytest.mark.slow
def test_transformers_loads_the_folder(ps, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=50, n_positions=8)
    config.save_pretrained(tmp_path)
    trained = transformers.GPT2LMHeadModel(config).eval()
    saved(ps, hold(ps, "a", trained.state_dict()), tmp_path / "m", extra_files=[tmp_path / "config.json"])
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "m")
    assert fingerprints(loaded.state_dict()) == fingerprints(trained.state_dict())


def test_the_lease_outlasts_the_name_and_the_pool_s_next_use(ps, tmp_path):
    gate = Future()
    first = ps.save(gate, tmp_path / "first")  # Holds up the queue.
    second = ps.save(hold(ps, "a", model(0), use_shared_memory_pool=True), tmp_path / "second")
    ps.unregister_checkpoint("a")
    gate.set_result(hold(ps, "b", model(1), use_shared_memory_pool=True))
    ps.unregister_checkpoint("b")
    assert [on_disk(future.result(WAIT_S)) for future in (first, second)] == [exact(model(1)), exact(model(0))]
    assert len(ps._runtime.registry.pool._idle) == 2


def test_it_returns_and_finishes_while_the_server_is_busy(ps, tmp_path):
    hold(ps, "a", model(0))
    busy, go = threading.Event(), threading.Event()

    def req_func(paths):
        busy.set()
        assert go.wait(WAIT_S)
        load(paths[0][1])

    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(ps.publish, "b", model(1), req_func)
        assert busy.wait(WAIT_S)
        try:
            assert on_disk(saved(ps, "a", tmp_path)) == exact(model(0))
            chained = ps.save(publishing, tmp_path)
        finally:
            go.set()
    assert on_disk(chained.result(WAIT_S)) == exact(model(1))
    assert len(contents(tmp_path)) == 2


def test_ranks_write_their_own_pieces(job, tmp_path, capsys):
    tensors = {"rows": noise((14, 5)), "columns": noise((2100, 1600)), "one": noise((1, 1)), "overlap": noise((6, 6))}

    def save(state):
        mine = {"shared": 1, "of": {state.rank: state.rank}, "everywhere": torch.ones(3)}
        for name, dim in ("rows", 0), ("columns", 1), ("one", 0):
            mine |= pieces({name: tensors[name]}, dim, state.rank % 3, 3)
        low = state.rank % 3
        mine["overlap"] = Piece(tensors["overlap"][:, low : low + 4], (0, low), (6, 6))
        if state.rank < 3:
            state.ps.register_checkpoint("a", named_tensors=mine)
        state.ps.gather_metas("a")
        future = state.ps.save("a", tmp_path)
        state.ps.unregister_checkpoint("a")
        for _ in range(20):
            state.ps.store_based_barrier()  # Collective calls go on meanwhile.
        return on_disk(future.result(WAIT_S))

    expected = exact({**tensors, "everywhere": torch.ones(3), "shared": 1, "of": {0: 0, 1: 1, 2: 2}})
    assert job(4).each(save) == [expected] * 4
    assert main(["inspect", "--verify", str(tmp_path)]) == 0


def test_it_never_replaces_other_things(ps, tmp_path):
    hold(ps, "a", model())
    (config := tmp_path / "config.json").write_text("1")
    ours = [saved(ps, "a", tmp_path / name, extra_files=config) for name in ("added", "edited")]
    (ours[0] / "notes.txt").write_text("mine")
    (ours[1] / "config.json").write_text("mine")
    for folder, culprit in zip([*ours, write_folder(tmp_path / "m", model())], ["notes", "config", INDEX], strict=True):
        before = contents(folder)
        with pytest.raises(errors.UsageError, match=f"no save wrote .*{culprit}"):
            saved(ps, "a", folder, extra_files=config)
        assert contents(folder) == before
    with pytest.raises(errors.UsageError, match="is not a folder"):
        saved(ps, "a", config)


def test_bad_arguments(ps, tmp_path):
    hold(ps, "a", model())
    ps.register_checkpoint("ungathered", named_tensors=model())
    for arguments, cause in [
        (("ungathered", tmp_path), "has not been gathered"),
        ((3, tmp_path), "must be a string"),
        (("a", ""), "must be a path"),
        (("a", tmp_path, "nope"), "'nope' has not been gathered"),
    ]:
        with pytest.raises(errors.UsageError, match=cause):
            ps.save(*arguments)
    (failed := Future()).set_exception(KeyError("upstream"))
    hold(ps, "wide", {"w": torch.ones(1, dtype=torch.complex128)})
    for name, options, cause in [
        (failed, {}, "KeyError: 'upstream'"),
        (Future(), {"timeout": 0.05}, "name did not resolve"),
        ("wide", {}, "cannot hold tensor 'w'"),
        ("a", {"extra_files": tmp_path / "config.json"}, "config.json, in extra_files, is missing"),
    ]:
        with pytest.raises(errors.CheckpointEngineError, match=cause):
            saved(ps, name, tmp_path / "m", **options)
    assert contents(tmp_path) == {}
    assert on_disk(saved(ps, "a", tmp_path)) == exact(model())
    ps.close()
    with pytest.raises(errors.UsageError, match="closed"):
        ps.save("a", tmp_path)
