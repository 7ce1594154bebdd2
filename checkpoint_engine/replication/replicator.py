"""A rank's part in replication, as a source and as a joiner."""

import ipaddress
import secrets
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from checkpoint_engine.base import wire
from checkpoint_engine.base.settings import Settings, Timeout
from checkpoint_engine.base.sockets import parse_host
from checkpoint_engine.cluster.call import Call
from checkpoint_engine.cluster.cluster import Cluster
from checkpoint_engine.devices.nixl import Agent
from checkpoint_engine.errors import UsageError, require_same
from checkpoint_engine.layout.adapters import MergeMark
from checkpoint_engine.registry.manifest import Gathered, Manifest
from checkpoint_engine.registry.registry import Registry
from checkpoint_engine.replication.blocks import BlockIndex
from checkpoint_engine.replication.fetch import Fetcher, Origin
from checkpoint_engine.replication.metas import Metas
from checkpoint_engine.replication.report import FetchReport
from checkpoint_engine.replication.server import BlockServer

_LOADED = "<loaded metas>"  # The name of the copy that `update` makes after `load_metas`.


class _Endpoint(wire.Message):
    endpoint: str
    secret: str


class _Loaded(wire.Message):
    key: tuple[str, str, str]
    held: list[str]  # The names under which this rank has that version.


class Replicator:
    """Serves this rank's checkpoints to other jobs, and fetches theirs. `loaded` has the metas of `load_metas`."""

    def __init__(self, cluster: Cluster, registry: Registry) -> None:
        self.loaded: Metas | None = None
        self._cluster = cluster
        self._registry = registry
        self._me = cluster.members[cluster.rank]
        neighbours = [member.rank for member in cluster.members if member.host == self._me.host]
        self.new_agent = partial(Agent, position=neighbours.index(cluster.rank), neighbours=len(neighbours))
        self._index = BlockIndex(registry, cluster.rank)
        self._fetcher = Fetcher(registry, self._index, self.new_agent)
        self._server: BlockServer | None = None
        self._endpoints: list[_Endpoint] = []

    def open(self, timeout: Timeout) -> None:
        """Start serving. Collective, so ranks do it as they meet; a rank alone waits until its metas are asked for."""
        with self._cluster.call("ParameterServer", timeout) as call:
            self._open(call)

    def _open(self, call: Call) -> None:
        secret = call.exchange(_Endpoint(endpoint="", secret=secrets.token_hex(32)))[0].secret
        address, lease_s = self.address(call.settings), call.settings.lease_seconds
        self._server = BlockServer(self._index, self.new_agent, call.rank, address, secret, lease_s)
        self._endpoints = call.exchange(_Endpoint(endpoint=self._server.endpoint, secret=secret))

    @contextmanager
    def serving(self, call: Call, gathered: Gathered) -> Iterator[Metas]:
        """Within the block, this rank serves its part of a checkpoint, committed or not."""
        if not self._endpoints:
            self._open(call)
        with self._index.offering(gathered):
            yield self.metas_of(gathered.manifest)

    def address(self, settings: Settings) -> str:
        """Where this rank listens for other jobs and for remote workers."""
        if settings.serve_address is None:
            return self._me.address
        host = parse_host(settings.serve_address, "PS_SERVE_ADDRESS")
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        except OSError as error:
            raise UsageError(f"PS_SERVE_ADDRESS={settings.serve_address!r}: {error}") from None
        address = str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])
        if ipaddress.ip_address(address).is_unspecified:
            raise UsageError(f"PS_SERVE_ADDRESS={address} cannot go into metas: give the address that joiners reach")
        return address

    def get_metas(self) -> dict[str, Any]:
        if self.loaded is not None:
            return self.loaded.plain
        entries = self._registry.entries
        names = [name for name, entry in entries.items() if entry.manifest and entry.manifest.name == name]
        if not names:
            raise UsageError("there are no metas before a checkpoint has been gathered: call gather_metas first")
        manifest, _ = self._registry.find(names[-1])
        if not self._endpoints:
            self.open(None)
        return self.metas_of(manifest).plain

    def metas_of(self, manifest: Manifest) -> Metas:
        """The metas of a checkpoint of this job. The ranks must have begun to serve."""
        return Metas(
            name=manifest.name,
            version=manifest.version,
            label=None if manifest.label == manifest.version else manifest.label,
            mark=None if manifest.mark == MergeMark() else manifest.mark,
            layout=manifest.layout.key,
            total_bytes=manifest.layout.catalogue.total_bytes,
            ranks=[
                held and served.endpoint for served, held in zip(self._endpoints, manifest.registrations, strict=True)
            ],
            secret=self._endpoints[0].secret,
        )

    def load_metas(self, metas: Mapping[str, Any]) -> None:
        parsed = Metas.parse(metas)
        if parsed != self.loaded:
            self.forget_loaded()
            self.loaded = parsed

    def forget_loaded(self) -> None:
        if self.loaded is not None:
            self.loaded = None
            self._registry.unregister(_LOADED)

    def hold_loaded(self, timeout: Timeout, headline: str) -> tuple[str, FetchReport | None]:
        """The local name of the checkpoint of the loaded metas. It is fetched unless this job has that version."""
        metas = self.loaded
        assert metas is not None
        with self._cluster.call("update", timeout, headline) as call:
            held = [
                name for name, found in self._registry.gathered().items() if found.manifest.version == metas.version
            ]
            replies = call.exchange(_Loaded(key=metas.key, held=held))
            require_same("the loaded metas", [reply.key for reply in replies])
            if common := set(held).intersection(*(reply.held for reply in replies)):
                return min(common), None
            self._registry.unregister(_LOADED)
            return _LOADED, self._fetcher.fetch(call, _LOADED, metas.plain, None, lambda: None)

    def fetch(self, name: str, origin: Origin, base: str | None, timeout: Timeout) -> FetchReport:
        with self._cluster.call("fetch", timeout) as call:
            return self._fetcher.fetch(call, name, origin, base, self.forget_loaded)

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
