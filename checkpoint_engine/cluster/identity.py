"""Which rank of which job this process is, from arguments or from what a launcher has set."""

import os
from typing import NamedTuple

import torch.distributed as dist

from checkpoint_engine.base.sockets import parse_host
from checkpoint_engine.errors import UsageError


class Identity(NamedTuple):
    rank: int
    world_size: int
    master: tuple[str, int]  # The host and port of the rendezvous.


def identify(rank: int | None, world_size: int | None, master_addr: str | None, master_port: int | None) -> Identity:
    grouped = dist.is_initialized()
    if world_size is None:
        world_size = _number("WORLD_SIZE", dist.get_world_size() if grouped else 1)
    if rank is None:
        rank = 0 if world_size == 1 else _number("RANK", dist.get_rank() if grouped else None)
    if not 0 <= rank < world_size:
        raise UsageError(f"rank {rank} is not one of a job of world_size {world_size}")
    if master_port is None:
        master_port = 0 if world_size == 1 else _number("MASTER_PORT", None) + 1
    if world_size > 1 and not 0 < master_port < 1 << 16:
        raise UsageError(f"master_port {master_port} is not a port")
    host = master_addr or os.environ.get("MASTER_ADDR", "").strip() or "127.0.0.1"
    if world_size > 1:
        host = parse_host(str(host), "master_addr" if master_addr else "MASTER_ADDR")
    return Identity(rank, world_size, (host, master_port))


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
