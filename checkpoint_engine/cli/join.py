"""Give engines the checkpoint of a running job; with `--follow`, each later one too."""

import argparse
import logging
import os
import time

from checkpoint_engine.base import wire
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.cli import engines, launch, seconds
from checkpoint_engine.cli.engines import ENDPOINT
from checkpoint_engine.errors import CheckpointEngineError, ProtocolError, RemoteError, UsageError
from checkpoint_engine.ps import ParameterServer, runtime_of
from checkpoint_engine.replication.metas import Metas, read_metas, write_metas

logger = logging.getLogger(__name__)

_POLLS_PER_CHECK = 10  # Asking an engine for its version costs it more than the metas cost the source.
_LONGEST_REST_S = 30.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("metas", help="the URL of the running job's service, or a file of its metas")
    parser.add_argument("--follow", action="store_true", help="stay, and take each new version as a delta")
    engines.add_arguments(parser)
    parser.add_argument("--endpoint", action="append", metavar="URL", help=f"may be repeated (default: {ENDPOINT})")
    parser.add_argument("--interval", type=seconds, default=1.0, help="seconds between looks at the metas")
    parser.add_argument("--save-metas-file", metavar="PATH", help="with --follow: let other jobs follow this one")
    launch.add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.save_metas_file and not args.follow:
        raise UsageError("--save-metas-file needs --follow: metas are of no use once this command has ended")
    launch.run_as_job(_join, args)
    return 0


def _join(args: argparse.Namespace) -> None:
    with ParameterServer(device=args.device, timeout=args.timeout) as ps:
        joiner = _Joiner(ps, args)
        if args.follow:
            joiner.follow()
        else:
            joiner.log(ps.fetch("joined", args.metas, timeout=args.timeout))
            joiner.log(ps.update("joined", joiner.engines, args.timeout, check_finite=args.check_finite))


class _Poll(wire.Message):
    metas: Metas | None
    outdated: bool  # An engine no longer has the version that it was given, as after a restart.


class _Joiner:
    """One rank of the command. Rank 0 polls the source for all, so that all ranks make the same calls."""

    def __init__(self, ps: ParameterServer, args: argparse.Namespace) -> None:
        self.engines = [engines.engine_at(url, args) for url in args.endpoint or [ENDPOINT]]
        self._ps = ps
        self._args = args
        self._ask_s = min(30, Settings.read().seconds(args.timeout) / 4)
        self._names: dict[str, str] = {}  # Of the registered checkpoints, by version.
        self._fetched: str | None = None  # These two are versions.
        self._served: str | None = None
        self._reported: list[str] | None = None  # What the engines said that they held, after the last update.
        self._polls = 0
        self._logged = ""

    def follow(self) -> None:
        """Poll for new versions for ever, retrying after failures. Only a wrong argument or a lost rank ends this."""
        rest_s = self._args.interval
        while True:
            metas, outdated = self._poll()
            try:
                if metas is not None and metas.version != self._fetched:
                    self._fetch(metas)
                if self._fetched is not None and (outdated or self._fetched != self._served):
                    self._update(self._fetched)
                rest_s = self._args.interval
            except UsageError:
                raise
            except CheckpointEngineError as error:
                self.log(f"will try again: {error}")
                rest_s = max(self._args.interval, min(2 * rest_s, _LONGEST_REST_S))
            time.sleep(rest_s)

    def _poll(self) -> tuple[Metas | None, bool]:
        with runtime_of(self._ps).cluster.call("join", self._args.timeout) as call:
            metas, outdated = None, False
            if call.rank == 0:
                try:
                    metas = Metas.parse(read_metas(self._args.metas, timeout_s=self._ask_s))
                except (RemoteError, ProtocolError) as error:
                    self.log(f"waiting: {error}")
            self._polls += 1
            if self._reported and self._polls % _POLLS_PER_CHECK == 0:
                outdated = self._engine_versions() not in (None, self._reported)
            replies = call.exchange(_Poll(metas=metas, outdated=outdated))
        return replies[0].metas, any(reply.outdated for reply in replies)

    def _fetch(self, metas: Metas) -> None:
        """Fetch a version. The previous one stays until the next fetch, as the delta base for this job's followers."""
        for version in self._names.keys() - {self._fetched, self._served}:
            self._ps.unregister_checkpoint(self._names.pop(version))
        if metas.version in self._names:  # The source has gone back to it.
            self._ps.gather_metas(self._names[metas.version], timeout=self._args.timeout)
        else:
            name, base = f"{metas.name}@{metas.version}", self._names.get(self._fetched or "")
            self.log(self._ps.fetch(name, metas.model_dump(), base, self._args.timeout))
            self._names[metas.version] = name
        self._fetched = metas.version
        if self._args.save_metas_file and self._ps.rank == 0:
            write_metas(self._args.save_metas_file, self._ps.get_metas())

    def _update(self, version: str) -> None:
        name, args = self._names[version], self._args
        self.log(self._ps.update(name, self.engines, args.timeout, check_finite=args.check_finite))
        self._served = version
        if os.environ.get("LOCAL_RANK", "0") == "0":
            self._reported = self._engine_versions() or [version] * len(self.engines)

    def _engine_versions(self) -> list[str] | None:
        try:
            return [engine.status(self._ask_s).version for engine in self.engines]
        except CheckpointEngineError:
            return None

    def log(self, what: object) -> None:
        """Log on rank 0 only, and skip a line that repeats the previous one."""
        if self._ps.rank == 0 and str(what) != self._logged:
            self._logged = str(what)
            logger.info("%s", self._logged)
