"""Turn a folder from one checkpoint into the next in one rename. Only rank 0's writer does this.

    .saving-TOKEN/new/    the new files, until they move into the folder, where their names are not yet listed
    .saving-TOKEN/old/    copies of the old index, and of the extra files that change
    .saving-TOKEN/now     a link to one of the two, if extra files change

The three indexes name every file that a save has made. Nothing else is ever removed.
"""

import fcntl
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from xxhash import xxh3_64_hexdigest

from checkpoint_engine.errors import ProtocolError, SourceError, UsageError, name_some
from checkpoint_engine.formats.delta import TABLE, DeltaTable, applies_after
from checkpoint_engine.formats.saved import FORMAT, INDEX, KEY, WORK, Saved
from checkpoint_engine.saving.messages import SaveSpec, decode_path
from checkpoint_engine.saving.writer.files import sync_folders, write_file

_WORK = re.compile(re.escape(WORK) + "[0-9a-f]{16}")
_OF_THE_FILE_SYSTEM = re.compile(r"\.nfs[0-9a-f]+|\.fuse_hidden[0-9a-f]+|lost\+found")


class StagedFolder:
    """The folder of one save. `prepare` checks and locks it, ranks write their files in `new`, and `commit` swaps them
    in. Until then, readers see what it held before."""

    def __init__(self, spec: SaveSpec) -> None:
        self._spec, self._folder = spec, spec.path
        self._work = spec.path / f"{WORK}{spec.token}"
        self.new = self._work / "new"
        self._extras: dict[str, str] = {}
        self._lock = -1

    def prepare(self) -> None:
        extras = _read_extras([decode_path(path) for path in self._spec.extra_files])
        self._extras = {name: xxh3_64_hexdigest(data) for name, data in extras.items()}
        made = [folder for folder in (self._folder, *self._folder.parents) if not os.path.lexists(folder)]
        if not made and not self._folder.is_dir():
            raise UsageError(f"{self._folder} is not a folder")
        self._folder.mkdir(parents=True, exist_ok=True)
        sync_folders(*(folder.parent for folder in made))
        self.clear()
        self._replaceable()
        self.new.mkdir(parents=True)
        for name, data in extras.items():
            write_file(self.new / name, data)

    def commit(self, files: list[str], index: dict[str, Any], outline: bytes) -> None:
        spec, folder, old = self._spec, self._folder, self._work / "old"
        state = f"state-{spec.tag}.json" if outline else None
        if state:
            write_file(self.new / state, outline)
        saved = Saved(
            format=FORMAT, version=spec.version, base=spec.base, files=files, state=state, extra_files=self._extras
        )
        index["metadata"][KEY] = saved.model_dump()
        write_file(self.new / INDEX, json.dumps(index, indent=1).encode())
        live = self._replaceable()
        if live and self._is_base_by_digest(live, files):
            raise self._holds_the_base()
        names = {*self._extras, *(live.extra_files if live else ())}
        changing = sorted(name for name in names if _digest(folder / name) != self._extras.get(name))
        old.mkdir()
        for name in [*changing, INDEX]:
            if (folder / name).exists():
                write_file(old / name, (folder / name).read_bytes())
        sync_folders(self.new, old, self._work, folder)

        for name in [*files, *filter(None, [state]), *([] if live else changing)]:
            os.replace(self.new / name, folder / name)
        if live and changing:  # Several names must switch together, so for a moment they all lead through one link.
            self._link("old", self._work / "now")
            for name in [*changing, INDEX]:
                self._link(f"{self._work.name}/now/{name}", folder / name)
            self._link("new", self._work / "now")
        else:
            sync_folders(folder)
            os.replace(self.new / INDEX, folder / INDEX)
            sync_folders(folder)
        with suppress(OSError):  # The save is done, and the next one will try again.
            self.clear()

    def _link(self, target: str, path: Path) -> None:
        os.symlink(target, self._work / "link")
        os.replace(self._work / "link", path)
        sync_folders(path.parent)

    def clear(self) -> None:
        """Remove the leftovers of earlier saves, finished or not. Readers still see the same checkpoint."""
        self._take_lock()
        folder = self._folder
        works = [path for path in folder.iterdir() if _WORK.fullmatch(path.name) and not path.is_symlink()]
        if not works:
            return
        for path in list(folder.iterdir()):
            if path.is_symlink() and _WORK.fullmatch(os.readlink(path).partition("/now/")[0]):
                if path.exists():
                    os.replace(path.resolve(), path)
                else:
                    path.unlink()
        sync_folders(folder)
        live = _read_saved(folder / INDEX)
        kept = _names(live) if live else set()
        for saved in filter(None, (_read_saved(work / side / INDEX) for work in works for side in ("new", "old"))):
            for name in _names(saved) - kept - {INDEX}:
                if name not in saved.extra_files or _digest(folder / name) == saved.extra_files[name]:
                    (folder / name).unlink(missing_ok=True)
        sync_folders(folder)
        for work in works:
            shutil.rmtree(work, ignore_errors=True)

    def _replaceable(self) -> Saved | None:
        """The checkpoint that the folder holds. Raises if it holds anything else."""
        folder, live = self._folder, _read_saved(self._folder / INDEX)
        ours = _names(live) if live else set()
        for name, digest in live.extra_files.items() if live else ():
            if (found := _digest(folder / name)) is None or found not in (digest, self._extras.get(name)):
                ours.discard(name)  # Someone has edited it.
        names = sorted(set(os.listdir(folder)) - ours)
        if others := [name for name in names if not (_WORK.fullmatch(name) or _OF_THE_FILE_SYSTEM.fullmatch(name))]:
            raise UsageError(f"{folder} holds things that no save wrote ({name_some(others)}): choose another folder")
        if live and live.base is None and self._spec.base is not None:
            raise UsageError(f"{folder} holds a whole checkpoint, which a delta cannot replace: choose another folder")
        if live and live.version == self._spec.base:
            raise self._holds_the_base()
        return live

    def _is_base_by_digest(self, live: Saved, files: list[str]) -> bool:
        """Whether the new delta applies to what the old one makes. A base that was registered from a copy of the
        tensors has another version than its folder."""
        if None in (self._spec.base, live.base) or live.version == self._spec.version or live.base == self._spec.base:
            return False
        try:
            old = [_read_table(self._folder / name) for name in live.files]
        except (OSError, SafetensorError, ProtocolError):
            return False  # A damaged delta cannot be the base of anything.
        return applies_after((_read_table(self.new / name) for name in files), old)

    def _holds_the_base(self) -> UsageError:
        return UsageError(
            f"{self._folder} holds the base of this delta, and neither could be restored once the delta had replaced "
            "it: choose another folder"
        )

    def _take_lock(self) -> None:
        if self._lock >= 0:
            return
        self._lock = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UsageError(f"another server is saving to {self._folder}") from None
        except OSError:
            pass  # Not every file system has locks.

    def close(self) -> None:
        fd, self._lock = self._lock, -1
        if fd >= 0:
            os.close(fd)


def _read_extras(paths: list[Path]) -> dict[str, bytes]:
    extras = {}
    for path in paths:
        if not path.is_file():
            raise SourceError(f"{path}, in extra_files, is {'not a regular file' if path.exists() else 'missing'}")
        if path.name in extras or path.name.endswith((".safetensors", ".safetensors.index.json")):
            raise UsageError(f"{path}, in extra_files, would clash with another file of the checkpoint")
        extras[path.name] = path.read_bytes()
    return extras


def _read_table(path: Path) -> DeltaTable:
    with path.open("rb") as file, safe_open(f"/proc/self/fd/{file.fileno()}", "np") as opened:
        return DeltaTable.decompress(opened.get_tensor(TABLE).tobytes())


def _digest(path: Path) -> str | None:
    return xxh3_64_hexdigest(path.read_bytes()) if path.is_file() else None


def _names(saved: Saved) -> set[str]:
    return {INDEX, *saved.files, *saved.extra_files, *filter(None, [saved.state])}


def _read_saved(index: Path) -> Saved | None:
    try:
        document = json.loads(index.read_bytes()) if index.is_file() else None
    except (ValueError, RecursionError):
        return None
    return Saved.within(document, index)
