"""A `req_func` as the target of an update. It may block until the update ends, or return at once."""

import asyncio
import inspect
from collections.abc import Callable

from torch.nn import Module

from checkpoint_engine.base import wire
from checkpoint_engine.base.threads import Background
from checkpoint_engine.errors import UsageError
from checkpoint_engine.layout.adapters import adapter_in
from checkpoint_engine.transports.base import Placement
from checkpoint_engine.update.address import Address
from checkpoint_engine.update.messages import Commit
from checkpoint_engine.update.rank.coordinator import Coordinator, Offer, Workers
from checkpoint_engine.update.rank.options import UpdateOptions
from checkpoint_engine.update.rank.resources import Resources
from checkpoint_engine.update.rank.session import Session
from checkpoint_engine.update.rank.target import Target
from checkpoint_engine.update.record import Change
from checkpoint_engine.update.report import Report

Paths = list[tuple[str, str]]
ReqFunc = Callable[[Paths], object]


def checked_req_func(given: object) -> ReqFunc:
    """Return `given` if it can be a `req_func`. Classes and modules are callable, but are refused as mistakes."""
    if not callable(given) or isinstance(given, type | Module):
        what = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
        raise UsageError(
            f"the target must be an engine such as VllmEngine(url), a list of engines, or a callable req_func, "
            f"not {what}"
        )
    return given


class _Address(wire.Message):
    text: str


class ReqFuncTarget(Target):
    """Each target rank has one worker, which opens a session of its own for each load."""

    def __init__(
        self, resources: Resources, coordinator: Coordinator, req_func: object, options: UpdateOptions, paired: bool
    ) -> None:
        """Unless `paired`, the workers are remote, and so no rank's device is used."""
        self._resources, self._coordinator, self._selection = resources, coordinator, options.selection
        sessions, call = coordinator.sessions, coordinator.sessions.call
        self._req_func: ReqFunc | None = None
        if call.rank in options.targets:
            self._req_func, address = checked_req_func(req_func), sessions.issue(paired).address
        else:  # Nothing listens there, so a worker that is given this rank's address learns at once of the mistake.
            address = Address(f"ipc://@checkpoint-engine-{resources.listener.server}-none", "0" * 8, call.timeout_s)
        self._addresses = call.share(_Address(text=address.reveal()))
        self.workers = Workers([Placement(rank, paired) for rank in options.targets], sessions.tickets)

    def meet(self, options: UpdateOptions, is_adapter: bool) -> Target:
        self._selection = options.selection
        return self

    def deliver(self, offer: Offer) -> Callable[[], Report]:
        sessions, manifest = self._coordinator.sessions, offer.payload.gathered.manifest
        call, change = sessions.call, Change(version=manifest.version, selection=self._selection, merged=offer.merged)
        commit = Commit(change=None if adapter_in(manifest.layout.catalogue.names) else change, label=offer.label)
        paths = [(rank.device_id, sent.text) for rank, sent in zip(call.members, self._addresses.replies, strict=True)]

        def end_sessions(loaded: list[Session]) -> None:
            call.barrier()  # A worker returns only if all have run their post-hooks.
            for session in loaded:
                sessions.end(session, commit)

        thread = None
        if req_func := self._req_func:
            thread = Background("req_func", lambda: self._run(req_func, paths))
            sessions.track(None, thread.future)
        report = self._coordinator.load(self.workers, offer, "update", end_sessions)
        if thread:
            thread.join()
        return lambda: report

    def _run(self, req_func: ReqFunc, paths: Paths) -> None:
        """An `async def` gets an event loop of its own."""
        self._resources.in_req_func.set(True)
        if inspect.iscoroutine(result := req_func(paths)):
            asyncio.run(result)
