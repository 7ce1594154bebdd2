"""The NIXL agents through which joiners read a source rank's checkpoints."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from checkpoint_engine.base.settings import Settings
from checkpoint_engine.devices import nixl
from checkpoint_engine.devices.nixl import Agent, Contact
from checkpoint_engine.errors import ResourceError
from checkpoint_engine.replication.blocks import CheckpointBlocks

NewAgent = Callable[[Sequence[Tensor]], Agent]
"""Makes an agent for some memory, with this rank's share of the cards."""


class SharedCheckpoints:
    """A checkpoint has one agent for all joiners, and only while one of them holds a lease. Callers hold a lock."""

    def __init__(self, new_agent: NewAgent) -> None:
        self.agents: dict[CheckpointBlocks, Agent] = {}
        self._new_agent = new_agent
        self._joiners: Counter[CheckpointBlocks] = Counter()

    @contextmanager
    def sharing(self, blocks: CheckpointBlocks) -> Iterator[Contact | None]:
        """Within the block, joiners can read the checkpoint through the yielded agent. It is None without NIXL."""
        if (agent := self.agents.get(blocks) or self._start(blocks)) is None:
            yield None
            return
        self.agents[blocks] = agent
        self._joiners[blocks] += 1
        try:
            yield agent.contact
        finally:
            self._joiners[blocks] -= 1
            if not self._joiners[blocks]:
                del self._joiners[blocks]
                self.agents.pop(blocks).close()

    def _start(self, blocks: CheckpointBlocks) -> Agent | None:
        if nixl.is_wanted(settings := Settings.read()):
            try:
                return self._new_agent(list(map(torch.from_numpy, blocks.memories.values())))
            except ResourceError as error:
                nixl.go_on_without(error, settings.transport == "nixl")
        return None
