"""What the ranks tell each other of their workers' answers, and the checks that need the answers of all workers."""

import logging
from collections.abc import Iterable

from checkpoint_engine.base import wire
from checkpoint_engine.errors import MismatchError, name_some
from checkpoint_engine.registry.manifest import Manifest
from checkpoint_engine.transports.needs import Needs
from checkpoint_engine.update.rank.values import ValueNeeds

logger = logging.getLogger(__name__)


class Answers(wire.Message):
    """What one rank's workers have answered to an offer."""

    needs: list[Needs]
    value_needs: dict[str, ValueNeeds]  # By engine.
    notes: dict[str, dict[str, list[str]]]  # By transport, and then by engine.
    any_post_hook: bool


def all_needs(of_ranks: Iterable[Answers]) -> list[Needs]:
    return [needs for answers in of_ranks for needs in answers.needs]


class FitCheck:
    """Judges whether a checkpoint fits all workers together. It lasts from update to update, to warn only once."""

    def __init__(self, warns: bool) -> None:
        self._warns = warns
        self._warned_missing: list[str] = []
        self._warned_differences: set[str] = set()

    def require_fit(self, manifest: Manifest, needs: list[Needs], strict: bool) -> list[str]:
        """Raise if the checkpoint does not fit the workers. Returns their parameters that the checkpoint lacks."""
        missing = list(dict.fromkeys(name for of_worker in needs for name in of_worker.missing))
        if any(of_worker.is_engine for of_worker in needs) and not any(of_worker.takes_any for of_worker in needs):
            offered = name_some(manifest.layout.catalogue.names, 3)
            why = f"its loader skips all that it has, such as {offered}" if offered else "it has no tensors"
            raise MismatchError(f"the engine takes nothing of {manifest.name!r}: {why}")
        if missing and strict:
            raise MismatchError(f"strict=True was passed, but {manifest.name!r} has nothing for {name_some(missing)}")
        self._require_same_config(needs, strict)
        if self._warns and missing and missing != self._warned_missing:
            self._warned_missing = missing
            text = "%r has nothing for %s, which keep their weights (see report.missing)"
            logger.warning(text, manifest.name, name_some(missing))
        return missing

    def _require_same_config(self, needs: list[Needs], strict: bool) -> None:
        """Without `strict=True` a difference is only logged: an engine's longer context, say, may be meant."""
        if differences := list(dict.fromkeys(text for of_worker in needs for text in of_worker.differences)):
            text = f"an engine's answers will differ from the model's, whose config has {name_some(differences)}"
            if strict:
                raise MismatchError(f"strict=True was passed, but {text}. Start the engine with the same config")
            if self._warns and text not in self._warned_differences:
                self._warned_differences.add(text)
                logger.warning(text)
