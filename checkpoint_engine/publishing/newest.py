"""The newest version of the weights that a server has delivered, from which new engines start.

That is the last checkpoint that was delivered whole, and on top of it the last *patch* of each selection of `only=`.
An adapter is no version of the weights, and neither is a call that fails.
"""

import logging
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from checkpoint_engine.base import wire
from checkpoint_engine.base.settings import Timeout
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.fleet.history import History, Served
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.publishing.metas_file import MetasFile
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.metas import Location, Metas
from checkpoint_engine.replication.replicator import Replicator
from checkpoint_engine.update.rank.coordinator import Offer
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.record import Change, Content

logger = logging.getLogger(__name__)

_MOST_LABELS = 4096


class _HasPath(wire.Message):
    has_path: bool


class _Delivery(NamedTuple):
    served: Served
    selection: str
    label: str
    check_finite: bool


class Newest:
    """Tracks the newest delivered version on every rank. One of them keeps the metas file, if there is one."""

    def __init__(self, registry: Registry, replicator: Replicator, history: History) -> None:
        self._registry, self._replicator, self._history = registry, replicator, history
        self._deliveries: list[_Delivery] = []  # The whole checkpoint, and then its patches, oldest first.
        self._job_has_file = False
        self._file: MetasFile | None = None
        self._metas: Metas | None = None
        self._has_warned = False
        self._content: Content | None = None  # Of the newest version, with or without a snapshot.
        self._labels = deque[str](maxlen=_MOST_LABELS)  # Of the versions that the file has named.
        self._engines: Collection[str] = ()  # Those of the last update that had any.
        self._awaits_engines = False

    def open_file(self, cluster: Cluster, path: Location | None, timeout: Timeout) -> None:
        """Collective. The first rank that has a path writes the file, and all ranks raise if it cannot."""
        with cluster.call("ParameterServer", timeout) as call:
            having = [reply.has_path for reply in call.exchange(_HasPath(has_path=path is not None))]
            self._job_has_file = any(having)
            if path is not None and having.index(True) == call.rank:
                self._file = MetasFile(path)
            if self._job_has_file:
                call.barrier()

    @property
    def base(self) -> list[Served]:
        """The last checkpoint that was delivered whole, if the job has a metas file from which new engines start."""
        return [delivery.served for delivery in self._deliveries[:1] if self._job_has_file]

    @contextmanager
    def awaiting_engines(self) -> Iterator[None]:
        """Wrap a wait for engines. While no version exists, the metas file tells starting engines to start empty.

        Otherwise they and the trainer would wait for each other. The notice stays if the wait fails, since with a short
        `skip_after` an engine might never see it.
        """
        self._awaits_engines = True
        self.refresh_file()
        yield
        self._awaits_engines = False
        self.refresh_file()

    def opened(self, engines: Collection[str]) -> None:
        """Call this on all ranks when an update's engines have said what they hold.

        An engine that is new to this server but reports one of its labels has started from the file. It was meant to
        follow the job from then on, so `only=` and adapters must not go on top of a version that has been superseded.
        """
        history, earlier = self._history, self._engines
        self._engines = tuple(engines) or earlier
        strangers = {label: history[label].status for label in engines if not history[label].meant}
        started = [label for label, status in strangers.items() if status and status.version in self._labels]
        if started and self._content:
            history.mean(started, history.meant_for([*engines, *earlier], [self._content]) or self._content)

    def delivered(self, offer: Offer, options: UpdateOptions, engines: Collection[str]) -> None:
        """Call this on all ranks when an update has succeeded. `options` are those given to `Target.meet`."""
        manifest, only, selection = offer.payload.gathered.manifest, offer.payload.only, options.selection
        names = manifest.layout.catalogue.names
        if adapter_in(names) is not None:
            return
        change = Change(version=manifest.version, selection=selection, merged=offer.merged)
        if self._content or not selection:
            self._content = (self._content or Content()).after(change)
        beneath = self._deliveries if selection else []
        content = (beneath[-1].served.content if beneath else Content()).after(change)
        sent = None if only is None else [names[tensor] for tensor in only.tolist()]
        served = Served(name=manifest.name, version=manifest.version, only=sent, content=content)
        deliveries = [delivery for delivery in beneath if delivery.selection != selection]
        deliveries.append(_Delivery(served, selection, offer.label, options.check_finite))
        if selection and not (beneath and self._meant(engines, beneath[-1].served, change) == content):
            self._lose(manifest.name, "it was sent with only=, on top of weights other than the last full update")
        elif not self._are_registered(deliveries):
            self._lose(manifest.name, "keep= leaves no snapshot of it, or of an update that lies beneath it")
        else:
            self._deliveries, self._has_warned = deliveries, False
            self._metas = self._metas_of(deliveries) if self._file else None
            self._history.note_newest(served)
            if self._job_has_file:
                self._labels.append(offer.label)

    def _meant(self, engines: Collection[str], beneath: Served, patch: Change) -> Content | None:
        """The weights that engines should hold after a patch.

        If the patch went to no engine, it counts as applied on top of any updates that the last engines have missed.
        """
        if engines:
            return self._history.meant_for(engines)
        return (self._history.meant_for(self._engines, [beneath.content]) or beneath.content).after(patch)

    def _lose(self, name: str, reason: str) -> None:
        self._deliveries, self._metas = [], None
        if self._file and not self._has_warned:
            logger.warning("no engine can start from %r, so new ones start empty for now: %s", name, reason)
        self._has_warned = True

    def _are_registered(self, deliveries: list[_Delivery]) -> bool:
        return all(self._registry.name_of(served.name, served.version) is not None for served, *_ in deliveries)

    def _metas_of(self, deliveries: list[_Delivery]) -> Metas:
        *beneath, (served, _, label, check_finite) = deliveries
        fields = {
            "label": None if label == served.version else label,
            "check_finite": None if check_finite else False,
            "only": served.only,
            "base": self._metas_of(beneath) if beneath else None,
            "content": served.content.model_dump(mode="json") if beneath else None,
        }
        manifest, _ = self._registry.find(self._registry.name_of(served.name, served.version) or served.name)
        return self._replicator.metas_of(manifest).model_copy(update=fields)

    def metas(self) -> Metas | None:
        """The metas of the newest version, if that is still registered. The ranks must be serving."""
        return self._metas_of(self._deliveries) if self._deliveries and self._are_registered(self._deliveries) else None

    def refresh_file(self) -> None:
        """Call this after anything that may have delivered or unregistered a checkpoint."""
        if self._file:
            metas = self._metas if self._are_registered(self._deliveries) else None
            self._file.name(metas, else_notice=self._content is not None or self._awaits_engines)

    def close(self) -> None:
        if self._file:
            self._file.close()
