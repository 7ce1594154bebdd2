"""The `PS_*` environment variables."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from checkpoint_engine.errors import UsageError

Timeout = timedelta | float | None


class Settings(BaseModel):
    """Each field is set by `PS_` and its name in capitals. An empty variable counts as unset."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    route: Literal["auto", "streamed", "direct"] = "auto"
    max_bucket_size_gb: float | None = Field(None, gt=0, le=1 << 20)
    mem_fraction: float = Field(0.9, gt=0, le=1)
    timeout_seconds: float = Field(600, gt=0)
    socket_dir: Path | None = None
    serve_address: str | None = None
    lease_seconds: float = Field(60, gt=0, le=1e6)
    transport: Literal["auto", "zmq", "nixl"] = "auto"
    p2p_store_rdma_devices: str | None = None
    writer_startup_seconds: float = Field(30, gt=0, le=1e6)
    writer_shutdown_seconds: float = Field(60, gt=0, le=1e6)
    max_pending_saves: int = Field(3, ge=1)
    max_pending_publishes: int = Field(3, ge=1)
    sglang_trace: bool = True
    metas: str | None = Field(None, repr=False)  # A URL may have a password.
    service_token: str | None = Field(None, repr=False)

    @classmethod
    def read(cls) -> "Settings":
        values = {name: os.environ.get(f"PS_{name.upper()}", "").strip() for name in cls.model_fields}
        try:
            return cls.model_validate({name: value for name, value in values.items() if value})
        except ValidationError as error:
            first = error.errors()[0]
            raise UsageError(f"PS_{str(first['loc'][0]).upper()}={first['input']!r}: {first['msg']}") from None

    @property
    def bucket_bytes(self) -> int | None:
        return None if self.max_bucket_size_gb is None else max(1, int(self.max_bucket_size_gb * (1 << 30)))

    def seconds(self, timeout: Timeout) -> float:
        """A caller's `timeout=` in seconds."""
        if timeout is None:
            timeout = self.timeout_seconds
        seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
        if not isinstance(seconds, int | float) or not seconds > 0:
            raise UsageError(f"timeout must be a positive timedelta or number of seconds, not {timeout!r}")
        return min(seconds, 1e7)  # Keeps "forever" within what system calls accept.
