"""The writer's life and death, and those of ranks, with real processes."""

import fcntl
import os
import resource
import signal
import subprocess
import sys
from concurrent.futures import Future
from pathlib import Path

import pytest

from checkpoint_engine import ParameterServer, errors
from checkpoint_engine.base.process import _started
from checkpoint_engine.saving import writer_process as handle
from tests.saving.states import contents, exact, hold, on_disk, pieces, saved, slow
from tests.saving.support import writer_pid
from tests.support.actors import WAIT_S, wait_until
from tests.support.tensors import model


def hangs_in_writing(sign):
    """It writes its pid to `sign` when it has got there."""
    return f"""
import os, pathlib, signal
def hang(*_):
    pathlib.Path({str(sign)!r}).write_text(f"{{os.getpid()}}.")
    signal.pause()
os.pwrite = hang
"""


def hung(sign):
    return int(wait_until(lambda: sign.exists() and sign.read_text().removesuffix("."), "the writer"))


def test_one_light_writer_serves_every_save(ps, tmp_path):
    assert ps._runtime.saver.coordinator.writer is None
    saved(ps, hold(ps, "a", model()), tmp_path)
    pid = writer_pid(ps)
    saved(ps, "a", tmp_path)
    assert writer_pid(ps) == pid
    assert "libtorch" not in Path(f"/proc/{pid}/maps").read_text()
    wait_until(lambda: "memfd:" not in Path(f"/proc/{pid}/maps").read_text(), "the segments to be unmapped")
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: _started(pid) is None)
    assert on_disk(saved(ps, hold(ps, "b", model(1)), tmp_path)) == exact(model(1))
    pid = writer_pid(ps)
    ps.close()
    assert _started(pid) is None


TROUBLES = {
    "failed to start: it exited with 1: .*ImportError: broken": ("raise ImportError('broken')", errors.ResourceError),
    "did not start within 0.2 s": ("import signal; signal.pause()", errors.PeerTimeoutError),
    "killed by signal 9": ("import os; os.pwrite = lambda *_: os.kill(os.getpid(), 9)", errors.PeerDiedError),
    "ZeroDivisionError": ("import os; os.pwrite = lambda *_: 1 / 0", errors.RemoteError),
    "safetensors: No space left on device": (
        "import os\ndef full(*_): raise OSError(28, os.strerror(28))\nos.pwrite = full",
        errors.ResourceError,
    ),
}


@pytest.mark.parametrize("cause", [cause if "No space" in cause else slow(cause) for cause in TROUBLES])
def test_trouble_reaches_the_future_and_the_next_save_works(ps, tmp_path, boot, monkeypatch, cause):
    with ParameterServer(device="cpu") as other:
        before = contents(saved(other, hold(other, "a", model()), tmp_path))
    boot(TROUBLES[cause][0])
    monkeypatch.setenv("PS_WRITER_STARTUP_SECONDS", "0.2" if "within" in cause else "")
    with pytest.raises(TROUBLES[cause][1], match=f"(?s){cause}"):
        saved(ps, hold(ps, "b", model(1)), tmp_path)
    assert contents(tmp_path) == before
    boot("")
    monkeypatch.delenv("PS_WRITER_STARTUP_SECONDS")
    assert on_disk(saved(ps, "b", tmp_path)) == exact(model(1))


@pytest.mark.slow
def test_the_kernel_refuses_a_write_or_the_folder_is_taken(ps, tmp_path):
    before = contents(saved(ps, hold(ps, "a", model()), tmp_path))
    resource.prlimit(writer_pid(ps), resource.RLIMIT_FSIZE, (10_000, 10_000))
    with pytest.raises(errors.ResourceError, match="File too large"):
        saved(ps, "a", tmp_path)
    fcntl.flock(fd := os.open(tmp_path, os.O_RDONLY), fcntl.LOCK_EX)
    with pytest.raises(errors.UsageError, match="another server is saving"):
        saved(ps, "a", tmp_path)
    os.close(fd)
    assert contents(tmp_path) == before


def test_close_gives_up_on_a_hung_writer_and_kills_it(ps, tmp_path, boot, monkeypatch):
    boot(hangs_in_writing(tmp_path / "sign"))
    futures = [ps.save(hold(ps, "a", model()), tmp_path / "m"), ps.save(Future(), tmp_path / "n")]
    pid = hung(tmp_path / "sign")
    monkeypatch.setenv("PS_WRITER_SHUTDOWN_SECONDS", "0.2")
    ps.close()
    assert all("PS_WRITER_SHUTDOWN_SECONDS" in str(future.exception(0)) for future in futures)
    wait_until(lambda: _started(pid) is None)


def test_close_waits_for_saves_whose_callbacks_use_the_server(ps, tmp_path):
    future = ps.save(hold(ps, "a", model()), tmp_path / "a")
    future.add_done_callback(lambda _: ps.unregister_checkpoint("a"))
    last = ps.save(hold(ps, "b", model(1)), tmp_path / "b")
    ps.close()
    assert (on_disk(future.result(0)), on_disk(last.result(0))) == (exact(model()), exact(model(1)))


@pytest.mark.slow
def test_a_script_without_a_main_guard_runs_once_and_its_exit_waits(tmp_path):
    (script := tmp_path / "train.py").write_text(f"""
import torch, checkpoint_engine
print("ran")
ps = checkpoint_engine.ParameterServer(device="cpu")
ps.register_checkpoint("a", named_tensors={{"w": torch.ones(3)}})
ps.gather_metas("a")
ps.save("a", {str(tmp_path / "m")!r})
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=WAIT_S)
    assert (done.returncode, done.stdout) == (0, "ran\n"), done.stderr
    assert list(on_disk(tmp_path / "m")) == ["w"]


@pytest.mark.parametrize("victim", [slow(0), 1])
def test_a_dead_rank_fails_every_future_and_takes_its_writer_along(job, tmp_path, victim):
    folder, pair = tmp_path / "m", job(2)
    for seed in range(2):
        pair.register(str(seed), lambda rank, seed=seed: pieces(model(seed), 0, rank, 2))
    with ParameterServer(device="cpu") as ps:
        saved(ps, hold(ps, "old", model(0)), folder)
        code = hangs_in_writing(tmp_path / "sign")
        pair.ranks[victim].run(lambda state: setattr(handle, "_BOOT", code + handle._BOOT))
        pair.each(lambda state: setattr(state, "futures", [state.ps.save("1", folder) for _ in range(2)]))
        pid = hung(tmp_path / "sign")
        os.kill(pair.ranks[victim].pid, signal.SIGKILL)
        for error in pair.ranks[1 - victim].run(lambda state: [future.exception(WAIT_S) for future in state.futures]):
            assert isinstance(error, errors.PeerDiedError)
            assert f"rank {victim}" in str(error)
        wait_until(lambda: _started(pid) is None, "the writer to die with its rank")
        assert on_disk(folder) == exact(model(0))
        assert len(contents(saved(ps, "old", folder))) == 2


def test_one_rank_s_mistake_fails_all_and_the_next_save_works(job, tmp_path):
    pair = job(2)
    for name in "ab":
        pair.register(name, lambda rank: pieces(model(), 1, rank, 2))
    for cause, save in {
        "'nope' has not been gathered": lambda state: saved(state.ps, ["a", "nope"][state.rank], tmp_path / "0"),
        "disagree on the versions": lambda state: saved(state.ps, "ab"[state.rank], tmp_path / "0"),
        "file system that they share": lambda state: saved(state.ps, "a", tmp_path / str(state.rank)),
    }.items():
        assert all(cause in str(error) for error in pair.errors(save))
    assert pair.each(lambda state: on_disk(saved(state.ps, "a", tmp_path / "0"))) == [exact(model())] * 2


@pytest.mark.parametrize(("busy", "then"), [(1, "never"), slow(1, "late"), slow(0, "late"), slow(0, "never")])
def test_the_next_save_works_after_a_rank_was_busy_past_the_timeout(job, tmp_path, busy, then):
    pair = job(2)
    for seed in range(2):
        pair.register(str(seed), lambda rank, seed=seed: pieces(model(seed), 1, rank, 2))
    for rank in [1 - busy, busy] if then == "late" else [1 - busy]:
        with pytest.raises(errors.PeerTimeoutError, match=rf"rank {busy}, .* never reached this call"):
            pair.ranks[rank].run(lambda state: saved(state.ps, "0", tmp_path, timeout=0.1))
    for seed in 1, 0:
        pair.each(lambda state, seed=seed: saved(state.ps, str(seed), tmp_path))
        assert on_disk(tmp_path) == exact(model(seed))


def test_a_scheduler_s_signals_leave_the_writer_to_finish(ps, tmp_path, boot):
    """They come before the writer's own code has run, and again as it writes."""
    boot("""
import os, signal
def warn():
    for name in "TERM", "USR1", "USR2", "INT", "HUP":
        os.kill(os.getpid(), getattr(signal, "SIG" + name))
warn()
os.pwrite = lambda *args, real=os.pwrite: warn() or real(*args)
""")
    assert on_disk(saved(ps, hold(ps, "a", model()), tmp_path)) == exact(model())
    pid = writer_pid(ps)
    ps.close()
    assert _started(pid) is None
