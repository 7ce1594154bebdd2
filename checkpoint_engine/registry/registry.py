"""The one owner of checkpoints' names on a rank.

A name has an entry from `register` or a gather until `unregister`. A collective call that makes a checkpoint, such as
`publish` or `fetch`, claims the name, fills a part that nobody else can see, and commits part and manifest together.
So no reader finds a part half made, and a call that fails before its commit has changed nothing.

A name that `publish` has made can be published again. The checkpoint that had it is then *replaced*: it stays, under a
name that no caller knows, until `keep` evicts it like any other. Its manifest keeps the old name, so the engines that
hold it and the joiners that have its metas still find it by that name and its version.

Only the thread that holds the server's lock changes entries. It replaces the whole table, so any thread may read.
"""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

from checkpoint_engine.base.deadline import Progress
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.devices.interface import Device
from checkpoint_engine.errors import Failure, UsageError, require_name
from checkpoint_engine.layout.layout import Layout
from checkpoint_engine.registry.applying import apply_to_base
from checkpoint_engine.registry.gather import Entry, Gathering
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.sources.memory.tensors import NamedTensors
from checkpoint_engine.sources.options import Options
from checkpoint_engine.sources.shards import Replicas
from checkpoint_engine.store.checkpoint import Checkpoint, Files, as_paths
from checkpoint_engine.store.pool import Pool

_MOST_ABSENT = 4096


class Registry:
    """The checkpoints of one rank, by name. Methods that take a `call` are collective."""

    def __init__(self, cluster: Cluster, device: Device) -> None:
        self.entries: Mapping[str, Entry] = {}  # Those with a manifest are in the order of their gathering.
        self.pool = Pool(device)
        self._cluster = cluster
        self._device = device
        self._layouts: Recent[str, Layout] = Recent()
        self._claimed: dict[str, tuple[Future[str], bool]] = {}  # Each with whether the name has a checkpoint already.
        self._promised: dict[str, Future[Any]] = {}
        self._absent: Recent[str, str] = Recent(_MOST_ABSENT)
        self._serials = count(1)

    def find(self, name: str) -> Gathered:
        """A gathered checkpoint, or an error that says what is lacking."""
        require_name(name)
        entry = self.entries.get(name, Entry())
        if found := self._usable(entry):
            return found
        if entry.part is None and (reason := self.why_absent(name)):
            raise UsageError(reason)
        if entry.manifest is None:
            raise UsageError(f"checkpoint {name!r} has not been gathered: call gather_metas on all ranks first")
        if entry.part is None and not any(entry.manifest.registrations):
            raise UsageError(f"no rank has registered a checkpoint named {name!r}")
        raise UsageError(f"checkpoint {name!r} was registered after it was gathered: call gather_metas again")

    def _usable(self, entry: Entry) -> Gathered | None:
        """The entry as a gathered checkpoint. None if it was never gathered, or was registered again afterwards."""
        manifest, own = entry.manifest, entry.part.id if entry.part else None
        is_usable = manifest and manifest.registrations[self._cluster.rank] == own and any(manifest.registrations)
        return Gathered(manifest, entry.part) if manifest and is_usable else None

    def why_absent(self, name: str) -> str | None:
        """Why a published name has no checkpoint, as a sentence for an error. None unless `keep` is the cause."""
        return self._absent.held.get(name)

    def look_up(self, name: str) -> Gathered | None:
        """Like `find`, but returns None instead of raising."""
        return self._usable(self.entries.get(name, Entry()))

    def gathered(self) -> dict[str, Gathered]:
        """All gathered checkpoints, replaced ones included, by their names in the registry and newest first."""
        return {name: found for name, entry in reversed(list(self.entries.items())) if (found := self._usable(entry))}

    def name_of(self, name: str, version: str) -> str | None:
        """The name here of the checkpoint that was gathered under this name with this version, if it is still there."""
        held = ((here, manifest) for here, (manifest, _) in self.gathered().items())
        return next((here for here, manifest in held if (manifest.name, manifest.version) == (name, version)), None)

    def find_by_id(self, name: str, checkpoint_id: str) -> Gathered:
        """The checkpoint that had this name when it had this `Manifest.id`, even if it has been replaced since."""
        if found := next((found for found in self.gathered().values() if found.manifest.id == checkpoint_id), None):
            return found
        self.find(name)
        raise UsageError(
            f"that version of {name!r} is gone, and the name now means a later one. Pass a larger keep=, or use the "
            "version before it is evicted"
        )

    def promise(self, name: str, outcome: "Future[Any]") -> None:
        """A call that has been queued will make this checkpoint. One thread at a time may promise."""
        self._promised = {other: future for other, future in self._promised.items() if not future.done()}
        self._promised[name] = outcome

    def awaited(self, name: str) -> "Future[Any] | None":
        """If a call on another thread is still making this checkpoint: a future of the name, or of its report."""
        if (promised := self._promised.get(name)) and not promised.done():
            return promised
        claimed, replaces = self._claimed.get(name, (None, False))
        return None if self.look_up(name) and not replaces else claimed

    @property
    def published(self) -> list[str]:
        """The names of the registered checkpoints that `publish` made, oldest first."""
        serials = {name: entry.published for name, entry in self.entries.items() if entry.published}
        return sorted(serials, key=serials.__getitem__)

    def new_part(self, options: Options) -> Checkpoint:
        return Checkpoint(self._device, self.pool, options)

    @contextmanager
    def claim(self, name: str, part: Checkpoint, may_replace: bool = False) -> Iterator[Checkpoint]:
        """Reserve for a part a name that is free or, with `may_replace`, one that `publish` has made.

        The part is freed afterwards unless it has been committed. If the block raises, that commit is undone, and a
        checkpoint that it has replaced gets its name back.
        """
        done, before = Future[str](), None
        try:
            require_name(name)
            if may_replace and (entry := self.entries.get(name, Entry())).published:
                before = entry.manifest
            else:
                self._require_free(name)
            self._claimed = {name: (done, before is not None)}
            yield part
        except BaseException as error:
            if isinstance(name, str) and self.entries.get(name, Entry()).part is part:
                others = {other: entry for other, entry in self.entries.items() if other != name}
                self.entries = _renamed(others, _replaced_name(before), name) if before else others
                part.release()
            done.set_exception(error)
            raise
        else:
            done.set_result(name)
        finally:
            self._claimed = {}
            part.release()

    def _require_free(self, name: str) -> None:
        require_name(name)
        if self.entries.get(name, Entry()).part is not None:
            raise UsageError(f"checkpoint {name!r} is already registered; unregister it first")

    def register(
        self,
        name: str,
        files: Files,
        open_tensors: Callable[[], tuple[NamedTensors, frozenset[str]]],
        options: Mapping[str, Any],
    ) -> None:
        """Register this rank's part. Local.

        A failure is recorded under the name and fails the gather, so that other ranks' parts are never sent alone.

        `open_tensors` gives the tensors, and the part's `buffers`.
        """
        self._require_free(name)
        self._absent.drop(name)
        before = self.entries.get(name, Entry())
        try:
            with self.claim(name, self.new_part(Options.of(options))) as part:
                tensors, part.buffers = open_tensors()
                self.place(part, as_paths(files), tensors, lambda nbytes: None)
                part.fill(lambda nbytes: None)
                self.entries = {**self.entries, name: Entry(part.retain(), before.manifest)}
        except BaseException as error:
            failure = Failure.caught(error, self._cluster.rank, "rank", f"register {name}")
            self.entries = {**self.entries, name: Entry(None, before.manifest, failure)}
            raise

    def place(self, part: Checkpoint, paths: list[Path], tensors: NamedTensors, progress: Progress) -> None:
        """Give a claimed part its sources. With `base=`, deltas are applied now, while the base still exists."""
        options, everyone = part.options, Replicas(self._cluster.rank, self._cluster.world_size)
        if options.base is None:
            part.place(paths, tensors, everyone, progress)
        elif not paths or tensors or options.dtype or options.rename or options.unlink_files:
            raise UsageError(
                "base= takes one delta's folder or more, and no named_tensors, dtype, rename or unlink_files"
            )
        else:
            apply_to_base(self.find(options.base), paths, part, everyone, progress)

    def begin_gather(self, call: Call, name: str, claimed: Checkpoint | None = None) -> Gathering:
        """Begin to gather a claimed part, or else what is registered under the name. It changes no entry."""
        require_name(name)
        entry = self.entries.get(name, Entry()) if claimed is None else Entry(claimed)
        return Gathering(self._cluster, self._device, call, name, entry, self._layouts)

    def gather(
        self,
        call: Call,
        name: str,
        claimed: Checkpoint | None = None,
        version: str | None = None,
        label: str | None = None,
    ) -> Manifest:
        """Gather and commit a claimed part, or else what is registered under the name."""
        gathering = self.begin_gather(call, name, claimed).join(call)
        gathered = gathering.finish(call, self.entries, version, label)
        self.commit(gathering, gathered)
        call.barrier()
        return gathered.manifest

    def commit(self, gathering: Gathering, gathered: Gathered, published: bool = False) -> None:
        """Add a gathered checkpoint to the registry.

        The ranks must synchronise afterwards, so that none hands out metas before all can serve them.
        """
        manifest, part = gathered
        before = self.entries.get(manifest.name, Entry())
        is_new = part is not None and part is not before.part
        # A rank that registered nothing has no reason to unregister, so manifests go when their owners' parts do.
        entries = {
            name: entry if name in gathering.registered_anywhere else replace(entry, manifest=None)
            for name, entry in self.entries.items()
            if name in gathering.registered_anywhere or entry.part or entry.failure
        }
        if is_new and before.published and before.manifest:
            entries = _renamed(entries, manifest.name, _replaced_name(before.manifest))
        entries.pop(manifest.name, None)
        if part is not None and is_new:
            serial = next(self._serials) if published else 0
            entries[manifest.name] = Entry(part.retain(), manifest, None, gathering.owners, manifest.id, serial)
        else:
            entries[manifest.name] = replace(before, manifest=manifest)
        self.entries = entries

    def evict(self, name: str, keep: int, newer: str) -> None:
        """Drop one of the `published` checkpoints, since `keep` leaves no room for it beside the `newer` one."""
        manifest = self.entries[name].manifest
        self._drop(name)
        if manifest and manifest.name == name:
            self._absent.put(
                name,
                f"checkpoint {name!r} was evicted by keep={keep}, to make room for {newer!r}. Pass a larger keep=, or "
                "use a checkpoint before so many newer ones are published",
            )

    def note_unkept(self, name: str) -> None:
        """A version was published under this name with no snapshot. The name must not go on meaning an older one."""
        if (before := self.entries.get(name, Entry())).published and before.manifest:
            self.entries = _renamed(self.entries, name, _replaced_name(before.manifest))
        self._absent.put(name, f"checkpoint {name!r} was published with keep=0, which takes no snapshot: pass keep=1")

    def unregister(self, name: str) -> bool:
        """Drop a name's checkpoint and the older versions that had the name. Returns False if there were none."""
        replaced = [here for here, entry in self.entries.items() if entry.manifest and entry.manifest.name == name]
        dropped = [here for here in (name, *replaced) if self._drop(here)]
        if dropped:
            self._absent.drop(name)
        return bool(dropped)

    def _drop(self, name: str) -> bool:
        entries = dict(self.entries)
        entry, self.entries = entries.pop(name, None), entries
        if entry is not None and entry.part is not None:
            entry.part.release()
        return entry is not None

    def close(self) -> None:
        for name in self.entries:
            self._drop(name)
        self.pool.clear()


def _replaced_name(manifest: Manifest) -> str:
    """The internal name of a checkpoint whose name was published again. It is the same on all ranks."""
    return f"{manifest.name} (replaced, {manifest.id})"


def _renamed(entries: Mapping[str, Entry], old: str, new: str) -> dict[str, Entry]:
    """The entries in the same order, with `old` renamed to `new`."""
    return {new if name == old else name: entry for name, entry in entries.items()}
