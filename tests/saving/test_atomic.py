"""A kill between any two changes to the file system leaves the old checkpoint or the new one."""

import itertools
import json
import multiprocessing
import os
import shutil
import signal

import pytest

from checkpoint_engine import ParameterServer, errors
from checkpoint_engine.devices.host import new_memfd
from checkpoint_engine.saving import coordinator
from checkpoint_engine.saving.messages import SaveSpec, encode_path
from checkpoint_engine.saving.writer import main as writer
from tests.saving.states import contents, exact, hold, on_disk, saved, slow, training_state
from tests.support.actors import WAIT_S
from tests.support.files import INDEX

EXTRAS = [{"config.json": "old", "gone": "old", "same": "same"}, {"config.json": "new", "come": "new", "same": "same"}]
CHANGES = ("replace", "symlink", "unlink", "mkdir", "rmdir", "pwrite", "ftruncate")


def write(ps, name, folder, extras, kill_at=None):
    """The writer's own code, in a fork that takes no time to start. Returns whether it was killed."""
    manifest, checkpoint = ps._runtime.registry.find(name)
    spec = SaveSpec(
        folder=encode_path(folder),
        extra_files=[encode_path(path) for path in extras],
        token=os.urandom(8).hex(),
        rank=0,
        world_size=1,
        version=manifest.version,
        base=None,
        shard_bytes=20_000,
    )
    fds = [new_memfd("blob") for _ in range(4)]
    blobs = [spec.encode(), *coordinator.encode_layout(manifest, 0), json.dumps(checkpoint.outline).encode()]
    for fd, blob in zip(fds, blobs, strict=True):
        os.write(fd, blob)

    def run():
        count = itertools.count()

        def counted(function):
            def call(*args, **options):
                if next(count) == kill_at:
                    os.kill(os.getpid(), signal.SIGKILL)
                return function(*args, **options)

            return call

        for change in CHANGES:
            setattr(os, change, counted(getattr(os, change)))
        save = writer.Save(fds[:1], lambda: None)
        for command in (
            ("layout", fds[1:3]),
            ("segments", [checkpoint.segments[0].fd]),
            ("prepare", []),
            ("write", []),
            ("commit", fds[3:]),
        ):
            save.execute(*command)

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join(WAIT_S)
    for fd in fds:
        os.close(fd)
    assert process.exitcode in (0, -signal.SIGKILL)
    return process.exitcode != 0


def seen(folder):
    if not (folder / INDEX).exists():
        with pytest.raises((errors.SourceError, FileNotFoundError)):
            on_disk(folder)
        return None
    return on_disk(folder), {
        name: (folder / name).read_text() for name in EXTRAS[0] | EXTRAS[1] if (folder / name).exists()
    }


def kill_everywhere(state, place, case):
    ps, extras = ParameterServer(device="cpu"), []
    wanted = [EXTRAS[case == "the same extra files"], EXTRAS[1]]
    for number, files in enumerate(wanted):
        hold(ps, str(number), training_state(number))
        (place / str(number)).mkdir()
        extras.append([place / str(number) / name for name in files])
        for path in extras[-1]:
            path.write_text(files[path.name])
    old, new = ((exact(training_state(number)), files) for number, files in enumerate(wanted))
    write(ps, "0", place / "old", extras[0])
    outcomes = []
    for kill_at in itertools.count():
        folder = place / f"killed at {kill_at}"
        if case != "first":
            shutil.copytree(place / "old", folder)
        if not write(ps, "1", folder, extras[1], kill_at):
            break
        outcomes.append([None if case == "first" else old, new].index(seen(folder)))
        if kill_at % 2:  # Clearing up may be killed too.
            write(ps, "0", folder, extras[0], kill_at % 5)
            assert seen(folder) == [None if case == "first" else old, new][outcomes[-1]]
        assert on_disk(saved(ps, "0", folder)) == old[0]
        assert len(contents(folder)) == 3
        assert not any(path.is_symlink() for path in folder.iterdir())
    return outcomes


@pytest.mark.parametrize("case", [slow("first"), "the same extra files", slow("other extra files")])
def test_a_kill_at_every_step(actors, shm, case):
    outcomes = actors.start().run(kill_everywhere, shm, case)
    assert outcomes == sorted(outcomes)
    assert outcomes.count(0) > 15
    assert outcomes.count(1) > 1


def test_all_is_synced_before_the_index_names_it(ps, tmp_path, boot):
    boot(f"""
import os
log = open({str(tmp_path / "log")!r}, "a", buffering=1)
def logged(name, subject, real):
    setattr(os, name, lambda *args: (real(*args), print(name, os.path.basename(subject(*args)), file=log))[0])
for name in "fsync", "pwrite":
    logged(name, lambda fd, *_: os.readlink(f"/proc/self/fd/{{fd}}"), getattr(os, name))
logged("replace", lambda source, target: target, os.replace)
""")
    folder = saved(ps, hold(ps, "a", training_state()), tmp_path / "m")
    log = (tmp_path / "log").read_text().splitlines()
    commit = log.index(f"replace {INDEX}")
    assert log[commit - 1] == log[commit + 1] == "fsync m"
    assert f"fsync {tmp_path.name}" in log
    for name in contents(folder):
        assert [line for line in log if line.endswith(name)][-2:] == [f"fsync {name}", f"replace {name}"]
