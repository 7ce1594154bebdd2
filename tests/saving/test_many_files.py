"""Checkpoints in more files than the usual soft limit lets a process open."""

import resource

import pytest

from checkpoint_engine import errors
from tests.saving.states import exact, on_disk, saved, slow
from tests.support.files import write_folder
from tests.support.jobs import load
from tests.support.tensors import fingerprints, model


def limit(soft, hard=None):
    hard = hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    return lambda state: resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def publish(state, name, source):
    got = []

    def req_func(paths):
        got.append(state.worker.run(lambda _, address: load(address), paths[state.rank][1]))

    state.ps.publish(name, source, req_func)
    return got[0]


@pytest.mark.parametrize(("shards", "route"), [(200, "direct"), slow(1000, "direct"), slow(1000, "streamed")])
def test_a_soft_limit_is_no_obstacle(job, shm, tmp_path, shards, route):
    if resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 10 * shards:
        pytest.skip("the hard limit on open files is too low")
    tensors, pair = model(count=2 * shards, shape=(4, 4)), job(2, route, prepare=limit(1024))
    folder = write_folder(shm, tensors, shards)
    for name, source in ("a", folder), ("b", sorted(folder.glob("*.safetensors"))), ("c", folder):
        assert pair.each(publish, name, source) == [fingerprints(tensors)] * 2
        assert all(
            pair.each(lambda state, name=name: state.ps._runtime.registry.find(name).checkpoint.files.mapped != [])
        )
    pair.each(lambda state: saved(state.ps, "b", tmp_path))
    assert on_disk(tmp_path) == exact(tensors)


def test_under_a_hard_limit_files_are_copied_or_the_error_says_so(job, shm):
    tensors, alone = model(count=300, shape=(4, 4)), job(1, prepare=limit(128, 256))
    folder = write_folder(shm / "fits", tensors, 100)
    for name in "abc":
        assert alone.each(publish, name, folder) == [fingerprints(tensors)]
    with pytest.raises(errors.ResourceError, match=r"too many open files .* hard limit is 256\. Raise that"):
        alone.each(publish, "d", write_folder(shm / "does not", tensors, 300))
    assert alone.each(publish, "d", folder) == [fingerprints(tensors)]
