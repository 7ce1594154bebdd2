"""The names that a trainer and any engine's processes must agree on."""

import re
from typing import Literal

from checkpoint_engine import __version__
from checkpoint_engine.base import wire

BUILD = f"{__version__} (protocol {wire.PROTOCOL})"
"""How an engine tells which release of this package it runs."""
OTHER_RELEASE = "it runs another release of this package: install the same one everywhere"
"""The error's text when an engine and a trainer cannot read each other's messages."""
Pause = Literal["wait", "keep", "abort"]
"""Requests in flight finish on the old weights, go on with the new, or end."""
PLUGIN = "checkpoint_engine"
"""The name of this package's plug-in and of its load format, in both engines."""
INITIAL = "default"
"""An engine's weight version before its first update."""
INCOMPLETE = "incomplete"
"""An engine's weight version during an update, and after one that could not be undone."""
REMOTE = "remote-"
"""With a number, what stands in place of a device id beside the address for remote workers."""


def release_numbers(version: str) -> tuple[int, ...]:
    """The major and minor number of an engine's release. A build from source counts as newer than all."""
    numbers = tuple(map(int, re.findall(r"\d+", version)[:2]))
    return numbers if numbers >= (0, 2) else (1000,)


def state_of(worker: str, is_whole: bool) -> str:
    """What a worker answers to the probe of a `ResumePlan`."""
    return f"{worker} is {'whole' if is_whole else 'torn'}"
