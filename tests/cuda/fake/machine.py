"""What all processes share: a folder with a file for each allocation, and one for each process that has it open."""

import os
from pathlib import Path

from checkpoint_engine.base.process import Process

UUIDS = ["aaaaaaaa-0000-4000-8000-000000000000", "bbbbbbbb-1111-4000-8000-111111111111"]
GPU_BYTES = 1 << 30


class Violation(AssertionError):
    """Behaviour that CUDA leaves undefined, or that would harm the process."""


class Machine:
    def __init__(self, folder):
        self.folder = Path(folder)

    def violate(self, what):
        """Recorded as well as raised, since the code under test may swallow it."""
        with open(self.folder / "violations", "a") as log:
            log.write(f"{what} (process {os.getpid()})\n")
        raise Violation(what)

    def take_violations(self):
        log = self.folder / "violations"
        lines = log.read_text().splitlines() if log.exists() else []
        log.unlink(missing_ok=True)
        return lines

    def allocation(self, name):
        return self.folder / f"{name}.memory"

    def opened(self, name):
        (self.folder / f"{name}.{os.getpid()}.{Process.current().started}.open").touch()

    def closed(self, name):
        (self.folder / f"{name}.{os.getpid()}.{Process.current().started}.open").unlink()

    def importers(self, name):
        """The living processes that have an allocation open."""
        marks = [path.name.split(".")[1:3] for path in self.folder.glob(f"{name}.*.open")]
        like = Process.current().model_copy
        return [pid for pid, started in marks if not like(update={"pid": int(pid), "started": started}).dead]
