"""Check a running engine: ask it what an update would ask, and have its workers visit this host."""

import argparse
import time
from collections import Counter

from checkpoint_engine.base.deadline import Deadline
from checkpoint_engine.base.http import HttpError, is_absence
from checkpoint_engine.base.settings import Settings
from checkpoint_engine.cli import engines
from checkpoint_engine.cli.doctor.finding import Finding
from checkpoint_engine.engines.contract import BUILD, INCOMPLETE, INITIAL
from checkpoint_engine.errors import CheckpointEngineError
from checkpoint_engine.fleet.engine import Engine, Status, UnfitError
from checkpoint_engine.fleet.http_client import HttpClient
from checkpoint_engine.fleet.visiting import Visited, visit
from checkpoint_engine.fleet.vllm.common import UNTESTED
from checkpoint_engine.ps import ParameterServer, runtime_of

_CHECKS = ("reachable", "release", "control routes", "plug-in", "state", "way back", "publish", "publish_async")
_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}
_POLL_S = 0.5

_START_IT = "start the engine, and check the URL's host and port. If it is starting or is in a long load, pass --wait"
_OPEN_THE_WAY = (
    "set PS_SERVE_ADDRESS, here and for the trainer, to an address of this host that the engine's hosts can reach, and "
    "let them connect to any TCP port there"
)
_SAME_RELEASE = "install the same release of this package beside the engine, and restart that"


def check_engine(args: argparse.Namespace) -> dict[str, Finding]:
    """With `--wait`, an engine that is not up is asked again until the timeout."""
    deadline = Deadline(args.timeout)
    while (findings := _check(args))["reachable"].status == "failed" and args.wait and not deadline.expired:
        time.sleep(_POLL_S)
    return findings


def _check(args: argparse.Namespace) -> dict[str, Finding]:
    """A check that cannot be made after another's failure is "skipped"."""
    findings = dict.fromkeys(_CHECKS, Finding("skipped", "not checked, since another check has failed"))
    kind = args.engine or _kind_of(args)
    # A sleeping SGLang is examined only if it may be woken. Only a pause would wake it, and none is sent.
    engine = engines.engine_of_kind(kind, args.endpoint, args.uds, wake=True)
    findings["reachable"] = Finding("ok", f"{engine!r} answers")
    try:
        status = engine.status(args.timeout)
        engine.require_single(status, args.timeout)
    except CheckpointEngineError as error:
        name, finding = _failure(error)
        if isinstance(error, UnfitError) and not args.engine and kind == "sglang":
            finding = finding._replace(fix=f"{finding.fix}. If it is vLLM, pass --engine vllm")
        return findings | {name: finding}
    findings |= {
        "release": _release(_NAMES[kind], status),
        "control routes": Finding("ok", "they answer, and always from the same engine"),
        "plug-in": _plugin(status),
        "state": _state(status),
    }
    return findings | _visits(engine, args)


def _kind_of(args: argparse.Namespace) -> str:
    """Of the two engines, only vLLM has this route."""
    try:
        HttpClient(args.endpoint, engines.headers_for("vllm"), args.uds).send("GET /version", args.timeout)
    except HttpError as error:
        return "vllm" if is_absence(error) else "sglang"
    except CheckpointEngineError:
        pass  # The first check meets this error again, and explains it.
    return "vllm"


def _failure(error: CheckpointEngineError) -> tuple[str, Finding]:
    """The name of the check that an error of `Engine.status` fails. A refusal gives its remedy after a colon."""
    text = str(error).partition("\n")[0]
    if is_absence(error):
        return "reachable", Finding("failed", text, _START_IT)
    if isinstance(error, HttpError):
        return "control routes", Finding("failed", text, "see the engine's log, and any proxy in front of it")
    cause, _, remedy = text.partition(": ")
    name = error.part if isinstance(error, UnfitError) else "state"
    return name, Finding("failed", cause, remedy or "see the engine's log")


def _release(engine: str, status: Status) -> Finding:
    if UNTESTED in status.features:
        detail = f"{engine} {status.release} is newer than any that was tested, so updates take slower ways"
        return Finding("warning", detail, "upgrade this package, or check the engine's answers after an update")
    return Finding("ok", f"{engine} {status.release}")


def _plugin(status: Status) -> Finding:
    if status.build != BUILD:
        detail = f"its workers have {status.build or 'an older release'} of this package, and this is {BUILD}"
        return Finding("warning", detail, _SAME_RELEASE)
    return Finding("ok", f"checkpoint-engine {BUILD}, as here")


def _state(status: Status) -> Finding:
    workers = _count(status.workers)
    if status.version == INCOMPLETE:
        detail = f"{workers}, paused with incomplete weights"
        return Finding("warning", detail, "unless an update is under way, publish all tensors to it")
    if status.is_empty and status.version == INITIAL:
        return Finding("ok", f"{workers}, holding requests until the first update")
    if status.paused:
        fix = "if it is asleep, publish with wake=True. If you have paused it, resume it when it is to serve"
        return Finding("warning", f"{workers}, paused or asleep, with weight version {status.version!r}", fix)
    return Finding("ok", f"{workers}, serving weight version {status.version!r}")


def _visits(engine: Engine, args: argparse.Namespace) -> dict[str, Finding]:
    """In `publish_async` every worker is remote, so that visit shows whether they can reach this host."""
    visits: dict[str, list[Visited]] = {}
    troubles: dict[str, str] = {}
    with ParameterServer(world_size=1, device=args.device, timeout=args.timeout) as ps:
        runtime = runtime_of(ps)
        for method in "publish_async", "publish":
            try:
                visits[method] = visit(runtime.resources, engine, method == "publish_async", args.timeout)
            except CheckpointEngineError as error:
                troubles[method] = error.failures[0].cause.removeprefix(f"{engine!r}: ").partition("\n")[0]
        findings = {method: Finding("ok", _transports(visited)) for method, visited in visits.items()}
        if not (trouble := troubles.get("publish_async")):
            address = runtime.replicator.address(Settings.read())
            findings["way back"] = Finding("ok", f"its workers have reached this host at {address}")
            if trouble := troubles.get("publish"):
                fix = "if the engine is in another container, set PS_SOCKET_DIR to a volume that both share"
                findings["publish"] = Finding("failed", trouble, fix)
            return findings
    if "release" in trouble or "protocol version" in trouble:
        return {"plug-in": Finding("failed", trouble, _SAME_RELEASE)}
    # Workers that share a device with a rank need no TCP, so `publish` may work all the same.
    return findings | {"way back": Finding("warning" if visits else "failed", trouble, _OPEN_THE_WAY)}


def _transports(visited: list[Visited]) -> str:
    """Workers on the CPU have no device to be told apart by."""
    counts = Counter((w.transport, "" if w.device_id.startswith("CPU-") else f" on {w.device_id}") for w in visited)
    each = ", ".join(f"{transport} for {_count(count)}{where}" for (transport, where), count in counts.items())
    return f"{each}, from a trainer of one process"


def _count(workers: int) -> str:
    return "1 worker" if workers == 1 else f"{workers} workers"
