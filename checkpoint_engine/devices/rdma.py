"""The RDMA cards that a process may use."""

import os
from pathlib import Path

from checkpoint_engine.base.settings import Settings

CARDS = Path("/sys/class/infiniband")


def rdma_cards(settings: Settings) -> list[str]:
    """Those named by `PS_P2P_STORE_RDMA_DEVICES`, else those that `NCCL_IB_HCA` lets through, else all."""
    if settings.p2p_store_rdma_devices:
        return [name.strip() for name in settings.p2p_store_rdma_devices.split(",") if name.strip()]
    present = sorted(os.listdir(CARDS)) if CARDS.is_dir() else []
    rule = os.environ.get("NCCL_IB_HCA", "").strip()
    excluding, rule = rule.startswith("^"), rule.removeprefix("^")
    exact, rule = rule.startswith("="), rule.removeprefix("=")
    names = tuple(filter(None, (entry.partition(":")[0].strip() for entry in rule.split(","))))
    return [card for card in present if not names or (card in names if exact else card.startswith(names)) != excluding]


def share_of(cards: list[str], position: int, ranks: int) -> list[str]:
    """The cards of one of a host's ranks. Neighbouring ranks get neighbouring cards, and none goes unused."""
    low = position * len(cards) // ranks
    return cards[low : max(low + 1, (position + 1) * len(cards) // ranks)]
