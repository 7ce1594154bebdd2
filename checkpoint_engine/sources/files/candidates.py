"""Which checkpoint a folder stands for. It may hold several: other formats, variants, or what earlier saves left."""

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from checkpoint_engine.errors import SourceError, name_some
from checkpoint_engine.formats.saved import INDEX, WORK, Saved
from checkpoint_engine.sources.files.folder import read_json, weight_map

logger = logging.getLogger(__name__)

_OF_RANK = re.compile(r"checkpoint_(0|[1-9]\d*)\.pt")
OF_VERL = re.compile(r"model_world_size_([1-9]\d*)_rank_(0|[1-9]\d*)\.pt")
_VARIANT = r"\.(?:fp8|fp16|bf16|fp32|ema|non_ema)(?=[.-])"
_INDEX = re.compile(r".+\.(safetensors|bin)(\.\w+)?\.index(\.\w+)?\.json")
_SHARD = re.compile(r"(?:shard-\d+-)?(.*)-(\d+)-of-(\d+)((?:\.\w+)?\.safetensors)")
_MODEL = re.compile(r"(?:shard-\d+-)?(?:model|pytorch_model|diffusion_pytorch_model|consolidated)\b")
_BINS = ("pytorch_model", "diffusion_pytorch_model")


class Candidate(NamedTuple):
    """The files that make one checkpoint. If they have an index file, it is the first path."""

    kind: Literal["index", "files", "dcp", "ranks", "verl"]
    paths: list[Path]
    document: Any = None  # What the index holds.

    def __str__(self) -> str:
        return self.paths[0].name + (f" (with {len(self.paths) - 1} more)" if self.paths[1:] else "")

    @property
    def changed_ns(self) -> list[int]:
        """When each of its files that exist was last written."""
        times = []
        for path in self.paths:
            with suppress(OSError):
                times.append(path.stat().st_mtime_ns)
        return times or [0]

    def newer_than(self, other: "Candidate") -> bool:
        return min(self.changed_ns) > max(other.changed_ns)


def choose(folder: Path) -> Candidate:
    """The checkpoint to read from a folder. Raises or warns wherever the user may have meant another."""
    try:
        # macOS leaves a "._" twin beside each file that it copies.
        names = sorted(name for name in os.listdir(folder) if not name.startswith(".") or name == ".metadata")
    except OSError as error:
        raise SourceError(f"{folder}: {error.strerror}") from error
    trainers = _trainers(folder, names)
    models, rivals, spares = _safetensors(folder, names)
    bins = _bins(folder, names, read_index=not (models or trainers))
    if not (found := models + trainers + bins):
        raise _nothing_in(folder, names)
    chosen = found[0]
    if models and found[1:] and not any(_is_whole_model(path.name) for path in chosen.paths):
        raise _ambiguous(folder, chosen, found[1])
    # Hubs offer one model in several forms, which are downloaded in any order.
    rivals += [other for other in trainers + ([] if models else bins) if other is not chosen]
    for other in rivals:
        if not chosen.newer_than(other):
            raise _ambiguous(folder, chosen, other)
        logger.warning("%s: reading %s, and not the older %s", folder, chosen, other)
    for other in spares + (bins if models else []):
        if other.newer_than(chosen):
            logger.warning("%s: reading %s, though %s is newer. To read that, name its files", folder, chosen, other)
    if "model_index.json" in names:
        logger.warning("%s: reading %s, and not the components of its diffusers pipeline", folder, chosen)
    return chosen


def _is_whole_model(name: str) -> bool:
    """Whether a file's name suggests a whole model, and not an adapter, a value head or a variant."""
    return bool(_MODEL.match(name)) and not re.search(_VARIANT, name)


def _trainers(folder: Path, names: list[str]) -> list[Candidate]:
    found = []
    if dcp := [folder / name for name in names if name == ".metadata" or name.endswith(".distcp")]:
        found.append(Candidate("dcp", dcp))
    if ranks := [folder / name for name in names if _OF_RANK.fullmatch(name)]:
        found.append(Candidate("ranks", ranks))
    jobs = [
        Candidate("verl", [folder / name for name in names if (m := OF_VERL.fullmatch(name)) and m[1] == size])
        for size in sorted({match[1] for match in map(OF_VERL.fullmatch, names) if match})
    ]
    return found + sorted(jobs, key=lambda job: job.changed_ns, reverse=True)


def _bins(folder: Path, names: list[str], read_index: bool) -> list[Candidate]:
    found = []
    for stem in _BINS:
        if (index := folder / f"{stem}.bin.index.json").name in names:
            found.append(_indexed(index) if read_index else Candidate("index", [index]))
        if (single := folder / f"{stem}.bin").name in names and not any(single in other.paths for other in found):
            found.append(Candidate("files", [single]))
    return found


def _safetensors(folder: Path, names: list[str]) -> tuple[list[Candidate], list[Candidate], list[Candidate]]:
    """The checkpoint to read, if any; rivals that it must be newer than; and files left out by convention."""
    files = [folder / name for name in names if name.endswith(".safetensors")]
    indexes = [folder / name for name in names if (match := _INDEX.fullmatch(name)) and match[1] == "safetensors"]
    indexes = [path for path in indexes if re.fullmatch(r".+\.safetensors\.index\.json", path.name)] or [
        path for path in indexes if not any(_is_whole_model(file.name) for file in files)
    ]
    if INDEX in names:
        indexes = [folder / INDEX]
    elif "model.safetensors" in names:
        indexes = []
    if len(indexes) > 1:
        raise SourceError(f"{folder} has several indexes ({name_some([p.name for p in indexes])}): name the files")
    if not indexes:
        return _unlisted(folder, files)

    chosen = _indexed(indexes[0])
    listed, stem = chosen.paths[1:], indexes[0].name.partition(".safetensors")[0]
    unlisted = sorted(set(files).difference(listed))
    again = re.compile(rf"{re.escape(stem)}(-\d+-of-\d+)?\.safetensors")
    same_name = [path for path in unlisted if again.fullmatch(path.name)]
    incomplete = {path for total, shards in _series(same_name) if len(shards) < total for path in shards}
    same_name = [path for path in same_name if path not in incomplete]
    if listed and not any(map(os.path.lexists, listed)) and same_name:  # `save_pretrained` leaves an old index.
        if (newer := Candidate("files", same_name)).newer_than(chosen):
            return [newer], [Candidate("index", indexes)], _as_one([p for p in unlisted if p not in same_name])
        raise _ambiguous(folder, newer, Candidate("index", indexes), ", whose shards are missing")
    if not _is_whole_model(indexes[0].name) and (whole := [p for p in unlisted if _is_whole_model(p.name)]):
        raise _ambiguous(folder, chosen, Candidate("files", whole))
    spares = [path for path in unlisted if path not in same_name]
    return [chosen], _as_one(same_name), _as_one(spares)


def _indexed(index: Path) -> Candidate:
    document = read_json(index)
    saved = Saved.within(document, index)
    shards = saved.files if saved else weight_map(document, index)
    return Candidate("index", [index, *(index.parent / shard for shard in shards)], document)


def _unlisted(folder: Path, files: list[Path]) -> tuple[list[Candidate], list[Candidate], list[Candidate]]:
    if files and any(folder.glob(f"{WORK}*")):
        raise SourceError(f"{folder} holds only what an unfinished save left")
    plain = {_stem(path) for path in files if not re.search(_VARIANT, path.name)}
    paths = [path for path in files if not (re.search(_VARIANT, path.name) and _stem(path) in plain)]
    if any(path.name.startswith("model") for path in paths):  # Mistral ships each model twice, under other names.
        paths = [path for path in paths if not path.name.startswith("consolidated")]
    for total, shards in _series(paths):
        if len(shards) < total:
            pattern = _SHARD.sub(r"\1-*-of-*\4", shards[0].name)
            raise SourceError(f"{folder} has only {len(shards)} of the {total} shards named {pattern}")
    return _as_one(paths), [], _as_one([path for path in files if path not in paths])


def _series(paths: list[Path]) -> list[tuple[int, list[Path]]]:
    """For each series of numbered shards: how many it should have, and a file for each number that it has."""
    series: dict[tuple[str, int, str], dict[int, Path]] = {}
    for path in paths:
        if match := _SHARD.fullmatch(path.name):
            series.setdefault((match[1], int(match[3]), match[4]), {})[int(match[2])] = path
    return [(total, list(shards.values())) for (_, total, _), shards in series.items()]


def _stem(path: Path) -> str:
    return re.sub(rf"{_VARIANT}|-\d+-of-\d+", "", path.name)


def _as_one(paths: list[Path]) -> list[Candidate]:
    return [Candidate("files", paths)] if paths else []


def _ambiguous(folder: Path, first: Candidate, second: Candidate, more: str = "") -> SourceError:
    return SourceError(
        f"{folder} holds two checkpoints, {first} and {second}{more}: move one away, or name the files to read"
    )


def _nothing_in(folder: Path, names: list[str]) -> SourceError:
    if "model_index.json" in names:
        parts = [name for name in names if (folder / name / "config.json").exists()]
        return SourceError(f"{folder} is a diffusers pipeline: name the folder of one component ({name_some(parts)})")
    return SourceError(f"{folder} holds no safetensors files, nor a checkpoint of DCP or of torch.save")
