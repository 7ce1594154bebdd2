"""Refuse a checkpoint that would be a mix of replicas that differ."""

from collections.abc import Iterable

import numpy as np

from checkpoint_engine.base import wire
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.groups import Groups
from checkpoint_engine.errors import SourceError, name_ranks, name_some
from checkpoint_engine.store.replicas import ReplicaDigests


class _Differing(wire.Message):
    names: list[str]
    folder: str | None


def require_equal_replicas(call: Call, groups: Groups, own: ReplicaDigests | None, balances: Iterable[int]) -> None:
    """Raise if any replica differs from the first. Collective, but free if the ranks' `balances` sum to zero.

    Equal replicas can leave a non-zero sum, if the first was given a tensor that a later one was not. So in that case
    the ranks compare the digests themselves.
    """
    if sum(balances) % (1 << 64) == 0:
        return
    columns = (own.labels, own.digests, own.of_first) if own else ([], [], [])
    table = np.array(columns, np.int64).T
    blobs = groups.all_gather(call, table[table[:, 2] == 1, :2].tobytes())
    of_first = set(map(tuple, np.frombuffer(b"".join(blobs), np.int64).reshape(-1, 2).tolist()))
    labels = {label for label, _ in of_first}
    rows = [
        row
        for row, (label, digest, _) in enumerate(table.tolist())
        if label in labels and (label, digest) not in of_first
    ]
    names, folder = ([own.names[row] for row in rows], own.folders[rows[0]]) if own and rows else ([], None)
    ranks = call.exchange(_Differing(names=names[:16], folder=folder))
    if not (odd := [rank for rank, reply in enumerate(ranks) if reply.names]):
        return
    examples = name_some(list(dict.fromkeys(repr(name) for name in ranks[odd[0]].names))[:3])
    if folder := ranks[odd[0]].folder:
        raise SourceError(
            f"the copies of {folder} differ: {name_ranks(odd)} read other bytes than the first rank that named it, as "
            f"in {examples}, so workers would get a mix of both. Bring all copies up to date, or name the folder on "
            "one host only"
        )
    raise SourceError(
        f"the replicas differ: {name_ranks(odd)} and the first replica have other values, as in {examples}, so workers "
        "would get a mix of both. replicated=True and DTensor's Replicate promise equal values. Broadcast the first "
        "replica's to the others, or give the tensors on that replica only; give shards as Pieces or with Shard"
    )
