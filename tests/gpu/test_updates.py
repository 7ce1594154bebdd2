"""Updates that succeed, on one GPU."""

import logging
import os
from logging.handlers import BufferingHandler

import pytest
import torch
from safetensors.torch import save_file

from checkpoint_engine import Piece, receive_into, update_weights_from_ipc
from checkpoint_engine.errors import CheckpointEngineError, ResourceError
from checkpoint_engine.store.segments import in_memory
from tests.support.jobs import bucket_setting, delivered
from tests.support.tensors import ALL_DTYPES, fingerprints, model, noise, part


def pins(job):
    return job.each(lambda state: state.ledger.calls["hostRegister"])


def test_memory_shm_and_disk_reach_the_worker(rig, shm, tmp_path):
    def held():
        every_dtype = {str(dtype): noise((5, 3), dtype) for dtype in ALL_DTYPES}
        return {**every_dtype, "scalar": noise(()), "empty": noise((0, 4)), "large": noise((700, 1000))}

    files = {shm / "a.safetensors": model(1, prefix="shm"), tmp_path / "b.safetensors": model(2, prefix="disk")}
    for path, tensors in files.items():
        save_file(tensors, path)
    job = rig.job(1)
    job.register("a", lambda rank: held(), files=list(files))
    expected = fingerprints({**held(), **model(1, prefix="shm"), **model(2, prefix="disk")})
    assert job.update("a") == job.update("a", verify=True) == [expected]
    assert pins(job) == [2 + in_memory(tmp_path)]  # The arena, and files in place.
    assert job.reports[0].route == "streamed"
    assert job.reports[0].workers[0].device_id.startswith("GPU-")


@pytest.mark.parametrize("lazy", [False, True])
def test_gpu_tensors_are_snapshotted_into_a_pool_that_is_pinned_once(rig, lazy):
    device, job = rig.device, rig.job(1)

    def odd(step, device):
        base = noise((40, 30), seed=step).to(device)
        eight_bit = noise((9, 7), torch.float8_e4m3fn, step).to(device)
        tensors = {name: tensor.to(device) for name, tensor in model(step).items()}
        return {**tensors, "t": base.t(), "slice": base[3:9, ::2], "fp8": eight_bit.t()}

    def register(state, step):
        tensors = odd(step, device)
        source = iter(tensors.items()) if lazy else tensors
        state.ps.register_checkpoint("a", named_tensors=source, use_shared_memory_pool=True)
        tensors["w0"].zero_()  # The trainer goes on.
        state.ps.gather_metas("a")

    for step in range(3):
        job.each(register, step)
        assert job.update("a") == [fingerprints(odd(step, "cpu"))]
        job.each(lambda state: state.ps.unregister_checkpoint("a"))
        assert pins(job) == [1]
    job.register("a", lambda rank: model(count=40), use_shared_memory_pool=True)
    assert job.update("a") == [fingerprints(model(count=40))]
    assert job.each(lambda state: (state.ledger.calls["hostRegister"], state.ledger.held("hostRegister"))) == [(2, 1)]


def test_a_conjugate_view_on_the_gpu_is_copied_into_pinned_memory(rig):
    device, job, waves = rig.device, rig.job(1), lambda: torch.full((1 << 16,), 1 + 2j)
    job.register("warm", lambda rank: {"w": waves()}, use_shared_memory_pool=True)
    job.each(lambda state: state.ps.unregister_checkpoint("warm"))
    job.register("a", lambda rank: {"w": waves().to(device).conj()}, use_shared_memory_pool=True)
    assert job.update("a") == [fingerprints({"w": waves().conj()})]


def test_gpu_weights_are_filled_and_the_ring_is_gone_before_the_post_hook(rig, tmp_path):
    device, job = rig.device, rig.job(1)
    job.register("a", part)

    def fill(state, address, is_freed):
        weights = {name: torch.zeros(t.shape, dtype=t.dtype, device=device) for name, t in part(0).items()}
        seen = []
        receive_into(weights, address, post_hook=lambda: seen.extend([state.ledger.left_open(), is_freed()]))
        return fingerprints(weights), seen

    def update(state, marker):
        real_free = state.runtime.free

        def free(pointer):
            real_free(pointer)
            marker.touch()

        state.runtime.free, got = free, []
        state.ps.update("a", lambda paths: got.extend(state.worker.run(fill, paths[0][1], marker.exists)))
        return got

    assert job.each(update, tmp_path / "freed") == [[fingerprints(part(0)), [{}, True]]]


def test_a_worker_in_the_ranks_own_process_opens_no_handle(rig):
    job = rig.job(1)
    job.register("a", part)
    got = job.each(lambda state: (delivered(state.ps, "a", verify=True), state.ledger.calls["ipcOpenMemHandle"]))
    assert got == [(fingerprints(part(0)), 0)]


def test_short_memory_costs_overlap_and_then_is_refused_before_any_weight_changes(rig):
    tensor_bytes, device = 4 << 20, rig.device
    job = rig.job(1, bucket_setting(tensor_bytes))
    job.register("a", lambda rank: model(count=4, shape=(tensor_bytes // 2,)))
    expected = fingerprints(model(count=4, shape=(tensor_bytes // 2,)))

    def leave_room(state, tensors):
        os.environ["PS_MEM_FRACTION"] = repr(tensors * tensor_bytes / torch.cuda.mem_get_info(device)[0])

    job.update("a")  # The worker's context now has its memory.
    for room, slots in ((8, 3), (2.6, 2), (1.5, 1)):
        job.each(leave_room, room)
        assert job.update("a") == [expected]
        assert job.reports[0].ring_bytes == slots * tensor_bytes
    job.each(leave_room, 0.7)
    with pytest.raises(ResourceError, match=r"needs a ring of 4,194,304 bytes.*PS_MEM_FRACTION") as refusal:
        job.update("a")
    assert refusal.value.workers == {0: "untouched"}


def test_memory_that_cannot_be_pinned_is_delivered_with_a_warning(rig):
    job = rig.job(1)

    def refuse_pins(state):
        register = state.runtime.hostRegister
        state.runtime.hostRegister = lambda pointer, nbytes, flags: register(pointer, 0, flags)
        state.log = BufferingHandler(100)
        logging.getLogger("checkpoint_engine").addHandler(state.log)

    job.each(refuse_pins)
    job.register("a", part)
    assert job.update("a") == [fingerprints(part(0))]  # So the driver's error did not linger for torch to find.
    ((warning,),) = job.each(lambda state: [record.getMessage() for record in state.log.buffer])
    assert "cannot pin" in warning
    assert pins(job) == [0]


def test_a_wrong_device_id_is_refused(rig):
    job, index = rig.job(1), torch.device(rig.device).index
    job.register("a", part)

    def update(state, device_id):
        def take(_, address):
            update_weights_from_ipc(None, address, device_id, run=len)

        state.ps.update("a", lambda paths: state.worker.run(take, paths[0][1]))

    with pytest.raises(CheckpointEngineError, match=f"not this worker's device {1 - index}") as refusal:
        job.each(update, 1 - index)
    assert refusal.value.workers == {0: "untouched"}
    job.each(update, index)


def test_two_ranks_broadcast_and_feed_a_subset(rig, shm):
    path = shm / "both.safetensors"
    save_file(model(7, prefix="file"), path)
    job = rig.job(2)
    job.register("a", part, files=[path])  # Both pin it.
    everything = fingerprints({**part(0), **part(1), **model(7, prefix="file")})
    assert job.update("a", verify=True) == [everything, everything]
    assert job.reports[0].network_bytes > 0
    assert job.update("a", ranks=[1]) == [None, everything]
    assert job.update("a", ranks=[0]) == [everything, None]
    job.register("b", part, files=[path])  # Pinning it again must not look like a change to "a".
    assert job.update("a") == [everything, everything]
    assert pins(job) == [4, 4]


def test_shards_are_cut_anew_for_each_worker(rig):
    device, job = rig.device, rig.job(2)

    def rows(rank):
        whole = model(shape=(64, 48))
        return {name: Piece(t[32 * rank :][:32].to(device), (32 * rank, 0), t.shape) for name, t in whole.items()}

    job.register("a", rows)
    whole = model(shape=(64, 48))
    wants = [dict.fromkeys(whole, (slice(None), slice(24 * rank, 24 * rank + 24))) for rank in range(2)]
    expected = [fingerprints({name: whole[name][region] for name, region in want.items()}) for want in wants]
    assert job.update("a", wants, verify=True) == expected
    assert job.update("a") == [fingerprints(whole)] * 2


def test_three_ranks_make_a_group_for_two_of_them(rig):
    job = rig.job(3)
    job.register("a", part)
    everything = fingerprints({**part(0), **part(1), **part(2)})
    assert job.update("a", ranks=[0, 2]) == [everything, None, everything]
