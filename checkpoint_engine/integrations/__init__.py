"""Adapters for RL frameworks. Each module imports its framework, so each needs the extra of its name."""

from importlib.metadata import requires

from packaging.requirements import Requirement

from checkpoint_engine.errors import UsageError


def require_release(framework: str, release: str) -> None:
    """Raises unless the framework's extra allows this release: an adapter relies on parts that change between them."""
    (allowed,) = {r.specifier for r in map(Requirement, requires("checkpoint-engine") or ()) if r.name == framework}
    if not allowed.contains(release, prereleases=True):
        raise UsageError(f"checkpoint-engine supports {framework}{allowed}, but this is {framework} {release}")
