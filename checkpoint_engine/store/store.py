"""The checkpoints registered on one rank, by name."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import Failure, UsageError
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.reading import Progress
from checkpoint_engine.sources.safetensors_file import OpenFile
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.checkpoint import Checkpoint
from checkpoint_engine.store.pool import Pool
from checkpoint_engine.store.snapshot import NamedTensors


class Store:
    def __init__(self, device: Device, rank: int, world_size: int) -> None:
        self.checkpoints: dict[str, Checkpoint] = {}
        self.failures: dict[str, Failure] = {}  # Remembered, so that the other ranks' parts never ship alone.
        self.pool = Pool(device)
        self.apply_delta: Callable[[Replicas, Checkpoint, Path, str, Progress], None]  # Set by the server.
        self._device = device
        self._everyone = Replicas(rank, world_size)

    @contextmanager
    def registering(self, name: str) -> Iterator[None]:
        """Around all the work of registering a name, the checks of its arguments included."""
        if not isinstance(name, str):
            raise UsageError(f"a checkpoint's name must be a string, not {name!r}")
        if name in self.checkpoints:
            raise UsageError(f"checkpoint {name!r} is already registered; unregister it first")
        try:
            yield
        except BaseException as error:
            self.failures[name] = Failure.caught(error, self._everyone.position, "rank", f"register {name}")
            raise
        self.failures.pop(name, None)

    def register(
        self,
        name: str,
        paths: list[Path],
        tensors: NamedTensors,
        options: Options,
        progress: Progress = lambda nbytes: None,
    ) -> None:
        checkpoint = Checkpoint(self._device, self.pool, options)
        try:
            if options.base is None:
                checkpoint.fill(paths, tensors, self._everyone, progress)
            elif len(paths) != 1 or tensors or options.dtype or options.rename or options.unlink_files:
                raise UsageError("base= takes one delta's folder, and no named_tensors, dtype, rename or unlink_files")
            else:
                self.apply_delta(self._everyone, checkpoint, paths[0], options.base, progress)
        except BaseException:
            checkpoint.release()
            raise
        self.checkpoints[name] = checkpoint

    def unregister(self, name: str) -> bool:
        """False if the name is unknown."""
        failure, checkpoint = self.failures.pop(name, None), self.checkpoints.pop(name, None)
        if checkpoint is not None:
            checkpoint.release()
        return checkpoint is not None or failure is not None

    def sound_files(self) -> list[OpenFile]:
        """The open files, of all checkpoints, that have not changed."""
        files = [file for checkpoint in self.checkpoints.values() for file in checkpoint.open_files]
        return [file for file in files if file.current_stamp() == file.stamp]

    def close(self) -> None:
        for name in list(self.checkpoints):
            self.unregister(name)
        self.pool.clear()
