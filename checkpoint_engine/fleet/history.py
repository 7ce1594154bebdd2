"""What a server remembers of engines from one update to the next.

What an engine holds is never taken from here: its workers' records say that. This has what an engine was *meant* to
hold, which checkpoint can restore it, and the facts that spare a steady step most of its requests.
"""

from collections.abc import Collection, Mapping

from pydantic import Field

from checkpoint_engine.base import wire
from checkpoint_engine.base.lru import Recent
from checkpoint_engine.base.process import Process
from checkpoint_engine.cluster.call import Call, Shared
from checkpoint_engine.fleet.engine import Status
from checkpoint_engine.layout.fp8 import Fp8Format
from checkpoint_engine.update.rank.listener import Listener
from checkpoint_engine.update.rank.values import ValueNeeds
from checkpoint_engine.update.record import Change, Content

_MOST_ENGINES = 4096
_MOST_LAYOUTS = 4
_NEWEST = "a new engine"  # The label under which the history has the version that new engines start from.


class Served(wire.Message):
    """The checkpoint that an engine was last given."""

    name: str
    version: str
    only: list[str] | None
    content: Content  # What the engine then held.


class Known(wire.Message):
    meant: Content | None = None  # What the engine would hold, had it taken every update that it was named in.
    meant_at: int = 0  # The history's count of changes when `meant` was set. A higher one is newer.
    served: Served | None = None
    status: Status | None = None  # None once the engine may have died or restarted.
    value_needs: dict[str, ValueNeeds] = Field(default_factory=dict)  # For the last few layouts. They go with `status`.


class _Memory(wire.Message):
    changes: int = 0
    stamp: str = ""  # A digest of all changes so far.
    engines: dict[str, Known] = Field(default_factory=dict)


class Missed(wire.Message):
    """An update that failed before the ranks had told each other its engines."""

    engines: tuple[str, ...]  # Each engine's `repr`, with which its label begins.
    selection: str


class _Summary(wire.Message):
    stamp: str
    gone: list[str]  # The engines of which a worker has closed its connection to the sender.
    surveys: list[str]
    missed: list[Missed]


class History:
    """What is known of each engine, replicated on all ranks.

    A rank that misses a change, for example through Ctrl-C, catches up in the next update.
    """

    _summaries: Shared[_Summary]  # Set by `share`.

    def __init__(self) -> None:
        self.surveys: Recent[str, dict[str, Fp8Format]] = Recent()
        self._memory = _Memory()
        self._connections: dict[str, list[tuple[bytes, Process]]] = {}  # This rank's to each engine's workers.
        self._missed: list[Missed] = []  # Failed updates that the other ranks have yet to learn of.
        self._is_agreed = False

    def share(self, call: Call, listener: Listener) -> None:
        """Call this at the start of every update, with the listener taken."""
        gone = [label for label, ends in self._connections.items() if not all(listener.reaches(*end) for end in ends)]
        own = _Summary(stamp=self._memory.stamp, gone=gone, surveys=list(self.surveys.held), missed=self._missed)
        self._summaries = call.share(own)
        self._is_agreed = False

    def agree(self, call: Call) -> None:
        """Bring all ranks' histories into agreement. Collective. Call this before reading the history."""
        if self._is_agreed:
            return
        summaries = self._summaries.replies
        if len({summary.stamp for summary in summaries}) > 1:
            self._memory = max(call.exchange(self._memory), key=lambda memory: memory.changes)
        self.forget_statuses(sorted({label for summary in summaries for label in summary.gone}))
        for missed in dict.fromkeys(missed for summary in summaries for missed in summary.missed):
            labels = [label for label in self._memory.engines if label.startswith(missed.engines)]
            self.miss([*missed.engines, *labels], missed.selection)
        self._missed, self._is_agreed = [], True

    def __getitem__(self, label: str) -> Known:
        return self._memory.engines.get(label, Known())

    def survey_of_all_ranks(self, key: str) -> dict[str, Fp8Format] | None:
        return self.surveys.held.get(key) if all(key in rank.surveys for rank in self._summaries.replies) else None

    def change(self, fields_by_label: Mapping[str, Mapping[str, object]]) -> None:
        """Replace some fields of what is known of each of these engines."""
        changed = {label: self[label].model_copy(update=fields) for label, fields in fields_by_label.items()}
        if not (changed := {label: known for label, known in changed.items() if known != self[label]}):
            return
        memory = self._memory
        kept = [(label, known) for label, known in memory.engines.items() if label not in changed]
        stamp = wire.digest(memory.stamp, *changed, *(known.encode() for known in changed.values()))
        engines = dict([*kept, *changed.items()][-_MOST_ENGINES:])
        self._memory = _Memory.model_construct(changes=memory.changes + 1, stamp=stamp, engines=engines)

    def meant_for(self, labels: Collection[str], held: Collection[Content] = ()) -> Content | None:
        """What the engines of one update should all hold: the newest that any of them was meant to.

        If none of them is known, they may stand in for an engine that has gone, and come back under another address.
        An engine that has started from the newest version was meant to hold that, if it is among what they have `held`.
        """
        known = [self[label] for label in labels if self[label].meant]
        known = known or [
            e for label, e in self._memory.engines.items() if e.meant and not e.status and label != _NEWEST
        ]
        known += [self[_NEWEST]] * (self[_NEWEST].meant in held)
        return max(known, key=lambda engine: engine.meant_at).meant if known else None

    def mean(self, labels: Collection[str], content: Content) -> None:
        self.change({label: {"meant": content, "meant_at": self._memory.changes} for label in labels})

    def note_newest(self, served: Served) -> None:
        """Record the version that new engines start from. They do so without telling this server."""
        self.change({_NEWEST: {"served": served, "meant": served.content, "meant_at": self._memory.changes}})

    def restorer_of(self, label: str, held: Collection[Content]) -> Served | None:
        """The checkpoint that gave all of an engine's workers what they hold: in an update, or as they started."""
        candidates = self[label].served, self[_NEWEST].served
        return next((served for served in candidates if served and {*held} == {served.content}), None)

    def miss(self, labels: Collection[str], selection: str, held: Content | None = None) -> None:
        """Record that these engines have missed an update.

        The trainer goes on from those weights, so a later update with `only=` would wrongly assume that they arrived.
        """
        if (before := self.meant_for(labels) or held) or not selection:
            self.mean(labels, (before or Content()).after(Change(version="missed", selection=selection)))

    def miss_later(self, missed: Missed) -> None:
        """Note a failed update of which only this rank may know. All ranks count it as missed in the next update."""
        if missed not in self._missed:
            self._missed = [*self._missed, missed]

    def connected(self, label: str, ends: list[tuple[bytes, Process]]) -> None:
        """Note this rank's connections to an engine's workers. While they stay open, the engine has not restarted."""
        self._connections[label] = ends

    def learn_value_needs(self, key: str, by_engine: Mapping[str, ValueNeeds]) -> None:
        """Note what engines need of a layout's values, since a steady step does not ask them before the pause."""
        learnt = {
            label: {**self[label].value_needs, key: needs} for label, needs in by_engine.items() if self[label].status
        }
        self.change({k: {"value_needs": dict([*known.items()][-_MOST_LAYOUTS:])} for k, known in learnt.items()})

    def forget_statuses(self, labels: Collection[str]) -> None:
        self.change({label: {"status": None, "value_needs": {}} for label in labels})
        self._connections = {label: ends for label, ends in self._connections.items() if self[label].status}

    def served_by_living_engines(self, excluded: Collection[str]) -> list[Served]:
        """The checkpoints that living engines serve, not counting the `excluded` engines."""
        living = (known for label, known in self._memory.engines.items() if known.status and label not in excluded)
        return [known.served for known in living if known.served]
