"""Which rank of which job this process is, from arguments or from what a launcher has set."""

import os
from contextlib import suppress
from typing import NamedTuple

import torch.distributed as dist

from checkpoint_engine.base.sockets import parse_host
from checkpoint_engine.cluster.announcement import LOOPBACK, StoreMaster
from checkpoint_engine.cluster.rendezvous import Master
from checkpoint_engine.errors import UsageError


class Identity(NamedTuple):
    rank: int
    world_size: int
    master: Master


def identify(rank: int | None, world_size: int | None, master_addr: str | None, master_port: int | None) -> Identity:
    grouped = dist.is_initialized()
    if world_size is None:
        world_size = _number("WORLD_SIZE", dist.get_world_size() if grouped else 1)
    if rank is None:
        rank = 0 if world_size == 1 else _number("RANK", dist.get_rank() if grouped else None)
    if not 0 <= rank < world_size:
        raise UsageError(f"rank {rank} is not one of a job of world_size {world_size}")
    host = master_addr or os.environ.get("MASTER_ADDR", "").strip() or None
    if world_size == 1:
        return Identity(rank, world_size, (host or LOOPBACK, master_port or 0))
    if host:
        host = parse_host(str(host), "master_addr" if master_addr else "MASTER_ADDR")
    if master_port is None and grouped and dist.get_world_size() == world_size:
        store = dist.distributed_c10d._get_default_store()
        return Identity(rank, world_size, StoreMaster(store, host, _fallback_port()))
    if master_port is None:
        master_port = _number("MASTER_PORT", None) + 1
    if not _is_port(master_port):
        raise UsageError(f"master_port {master_port} is not a port")
    return Identity(rank, world_size, (host or LOOPBACK, master_port))


def _fallback_port() -> int | None:
    with suppress(UsageError):
        if _is_port(port := _number("MASTER_PORT", None) + 1):
            return port
    return None


def _is_port(number: int) -> bool:
    return 0 < number < 1 << 16


def _number(variable: str, default: int | None) -> int:
    text = os.environ.get(variable, "").strip()
    if not text and default is not None:
        return default
    if not text:
        raise UsageError(f"a job of several ranks needs {variable.lower()}= or {variable}, which torchrun sets")
    try:
        return int(text)
    except ValueError:
        raise UsageError(f"{variable}={text!r} is not an integer") from None
