"""What a caller can ask of an update of engines, beyond what any update takes."""

from dataclasses import dataclass, fields
from datetime import timedelta
from math import inf

from checkpoint_engine.engines.contract import INCOMPLETE, INITIAL
from checkpoint_engine.errors import UsageError


@dataclass(frozen=True)
class FleetOptions:
    """The arguments of an update that apply only to engines. `ParameterServer.update` describes each."""

    version: str | int | None = None
    rolling: int | None = None
    skip_after: float | timedelta | None = None

    def require_valid(self) -> None:
        if self.version is not None and (
            type(self.version) not in (str, int) or self.version in ("", INITIAL, INCOMPLETE)
        ):
            raise UsageError(
                f"version must be a string other than {INITIAL!r} and {INCOMPLETE!r}, not {self.version!r}"
            )
        if self.rolling is not None and (type(self.rolling) is not int or self.rolling < 1):
            raise UsageError(f"rolling must be a number of engines, 1 or more, not {self.rolling!r}")
        if (seconds := self.skip_after_s) is not None and not (isinstance(seconds, int | float) and 0 <= seconds < inf):
            raise UsageError(f"skip_after must be a number of seconds or a timedelta, not {self.skip_after!r}")

    def require_none(self) -> None:
        """Raise if any option is set, since none applies when the target is a `req_func`."""
        if given := [field.name for field in fields(self) if getattr(self, field.name) is not None]:
            raise UsageError(f"{given[0]}= needs engines as the target, not a req_func")

    @property
    def skip_after_s(self) -> float | None:
        return self.skip_after.total_seconds() if isinstance(self.skip_after, timedelta) else self.skip_after

    def terms(self) -> dict[str, str]:
        """What must be the same on all ranks."""
        return {f"{field.name}=": str(getattr(self, field.name)) for field in fields(self)}
