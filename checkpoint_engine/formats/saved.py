"""What the index of a folder says if `save` wrote it. The writer imports this, and so it imports no torch."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, ValidationError

from checkpoint_engine.base.wire import Message
from checkpoint_engine.errors import SourceError

INDEX = "model.safetensors.index.json"
KEY = "checkpoint_engine"
FORMAT = 1
WORK = ".saving-"
"""Starts the name of the folder, within the checkpoint's, in which a save is prepared."""

_FileName = Annotated[str, Field(pattern=r"^[^/\x00]+$")]


class Saved(Message):
    """The record that `save` writes under `KEY` in the index's metadata."""

    format: int
    version: str
    base: str | None  # The version that a delta was made from.
    files: list[_FileName]
    state: _FileName | None  # The file that holds the outline of nested state, if there is any.
    extra_files: dict[_FileName, str]  # Each with its digest.

    @staticmethod
    def within(document: Any, index: Path) -> "Saved | None":
        metadata = document.get("metadata") if isinstance(document, dict) else None
        if not isinstance(metadata, dict) or not isinstance(record := metadata.get(KEY), dict):
            return None
        if (found := record.get("format")) != FORMAT:
            raise SourceError(
                f"{index} has format {found}, and this release reads format {FORMAT}: upgrade checkpoint-engine"
            )
        try:
            return Saved.model_validate(record)
        except ValidationError as error:
            first = error.errors()[0]
            raise SourceError(f"{index}: malformed at {KEY}.{first['loc'][0]}: {first['msg']}") from None
