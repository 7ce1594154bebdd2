"""The way that each part takes through the network. A part is the fragments that one owner has for one audience."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import numpy as np

from checkpoint_engine.base.wire import Ints
from checkpoint_engine.layout.boxes import aligned, group_starts
from checkpoint_engine.layout.demand import Demand


class Topology(NamedTuple):
    hosts: Sequence[str]  # Of each rank.
    broadcast_knows_hosts: bool  # NCCL's broadcast enters each host once. Gloo's ignores hosts.


class Transfer(NamedTuple):
    peer: int  # For a broadcast, the root.
    offset_bytes: int
    nbytes: int


@dataclass
class Exchange:
    sends: list[Transfer] = field(default_factory=list)
    receives: list[Transfer] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.sends or self.receives)


@dataclass
class Traffic:
    """One rank's transfers in one step, in order."""

    between_hosts: Exchange = field(default_factory=Exchange)
    within_host: Exchange = field(default_factory=Exchange)  # A part enters a host once, and is passed on here.
    broadcasts: list[Transfer] = field(default_factory=list)  # Among the targets.

    def __bool__(self) -> bool:
        return bool(self.between_hosts or self.within_host or self.broadcasts)


class Parts(NamedTuple):
    """Where parts lie in one ring, sorted by step, audience and owner."""

    step: Ints
    audience: Ints
    owner: Ints
    offset: Ints
    nbytes: Ints

    @classmethod
    def of(cls, demand: Demand, packed: Ints, step: Ints, offset: Ints) -> "Parts":
        """`packed` lists fragments sorted by part, and `step` and `offset` have an entry for each of them."""
        audience, owner = demand.audience[demand.item[packed]], demand.fragments.owner[packed]
        firsts = group_starts(step, audience, owner)
        nbytes = np.add.reduceat(aligned(demand.fragments.nbytes[packed]), firsts)
        return cls(step[firsts], audience[firsts], owner[firsts], offset[firsts], nbytes)


def traffic(demand: Demand, topology: Topology, steps: int, parts: Parts) -> list[Traffic]:
    """This rank's sends, receives and broadcasts in each step."""
    rank, targets, hosts = demand.rank, demand.targets, topology.hosts
    is_target, target_hosts = set(targets), len({hosts[target] for target in targets})
    may_broadcast = len(targets) > 1 and (topology.broadcast_knows_hosts or target_hosts in (1, len(targets)))

    @cache
    def by_host(audience: int) -> dict[str, list[int]]:
        listed: dict[str, list[int]] = {}
        for receiver in demand.audiences[audience]:
            listed.setdefault(hosts[receiver], []).append(receiver)
        return listed

    def first_to_get(receivers: list[int], source: int) -> list[int]:
        """Which of one host's receivers get a part from its owner.

        Owners choose different ones, so that all the host's links are used.
        """
        return receivers if hosts[receivers[0]] == hosts[source] else [receivers[source % len(receivers)]]

    def exchange_with(peer: int, of_step: Traffic) -> Exchange:
        return of_step.within_host if hosts[peer] == hosts[rank] else of_step.between_hosts

    result = [Traffic() for _ in range(steps)]
    for number, index, source, at, length in zip(*(column.tolist() for column in parts), strict=True):
        of_step = result[number]
        if may_broadcast and len(demand.audiences[index]) == len(targets):
            # An owner with no worker hands its part to one target, which broadcasts it.
            first = [source if source in is_target else targets[source % len(targets)]]
            if rank in is_target:
                of_step.broadcasts.append(Transfer(first[0], at, length))
        elif source == rank:
            first = [peer for receivers in by_host(index).values() for peer in first_to_get(receivers, source)]
        else:
            neighbours = by_host(index)[hosts[rank]]
            first = first_to_get(neighbours, source)
            if rank not in first:
                of_step.within_host.receives.append(Transfer(first[0], at, length))
            elif len(first) < len(neighbours):
                of_step.within_host.sends += [Transfer(peer, at, length) for peer in neighbours if peer != rank]
        if source == rank:
            for peer in (peer for peer in first if peer != rank):
                exchange_with(peer, of_step).sends.append(Transfer(peer, at, length))
        elif rank in first:
            exchange_with(source, of_step).receives.append(Transfer(source, at, length))
    return result


def links(demand: Demand, topology: Topology) -> Traffic:
    """Transfers with every peer that this rank has in any step of the streamed route. Their offsets mean nothing."""
    owner, audience = demand.fragments.owner, demand.audience[demand.item]
    _, examples = np.unique(audience * (owner.max(initial=0) + 1) + owner, return_index=True)
    zeros = np.zeros_like(examples)  # A part for each audience and owner, as if all were in one step.
    return traffic(demand, topology, 1, Parts.of(demand, examples, zeros, zeros))[0]
