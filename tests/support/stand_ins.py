"""HTTP servers on the loopback interface that act as vLLM and SGLang do, with a thread for each worker."""

import json
import math
import os
import re
import socket
import socketserver
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

from checkpoint_engine import SglangEngine, VllmEngine
from checkpoint_engine.engines.contract import BUILD, state_of
from checkpoint_engine.engines.sglang.contract import ROUTE
from checkpoint_engine.engines.vllm.contract import DISPATCHER, EXTENSION, PAUSE, Description, Lockstep
from checkpoint_engine.layout.fp8 import Fp8Format, Fp8Tensors
from checkpoint_engine.layout.masks import mask_of
from checkpoint_engine.layout.wants import Want
from checkpoint_engine.transports.needs import Choice, Needs
from checkpoint_engine.update.address import OPENING
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.receiver import Receiver
from tests.support.tensors import fingerprints


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    wbufsize = -1  # An answer in two writes would wait for the client's delayed acknowledgement.

    def handle(self):
        self.server.stand_in.connections.append(self.connection)
        with suppress(OSError):  # The client has given up, or the server has closed.
            super().handle()

    def finish(self):
        with suppress(OSError):
            super().finish()

    def do_GET(self):
        url = urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, answer = self.server.stand_in.answer(url.path[1:], dict(parse_qsl(url.query)), body, self.headers)
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(data)
        if event := self.server.stand_in.on_answer.get(operation_in(body)):
            self.wfile.flush()
            event.set()

    do_POST = do_GET

    def log_message(self, *args):
        pass


class _TcpServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = True  # A restarted engine takes the port of one that was killed.


class StandIn:
    """`weights` has each worker's fingerprints. `served` has their values at each moment that it began to serve.

    `before[route](body)` runs first, and may return a `(status, answer)` in place of the route's own.
    `on_bucket(worker, weights)` runs after a worker has loaded each bucket, and may raise.
    With `files`, it starts from those tensors, and its workers can tell whether a checkpoint has them all.
    """

    def __init__(self, workers=1, port=0, uds=None, token=None, host="127.0.0.1", files=None):
        self.weights = [fingerprints(files or {}) for _ in range(workers)]
        self.receivers = [Receiver() for _ in range(workers)]
        self.connections = []
        self._parameters = files and set(files)
        self.served = []
        self.served_as = []  # The version that it reported at each of those moments.
        self.calls = []
        self.before = {}
        self.on_answer = {}
        self.on_bucket = lambda worker, weights: None
        self.wants = [None] * workers
        self.float16 = []  # The tensors that its workers say they cast to float16, and the pairs that they tie.
        self.tied = ()
        self.version = "default"
        self.paused = False
        self.written_while_serving = False
        self._token = token
        kind = socketserver.ThreadingUnixStreamServer if uds else _TcpServer
        self._server = kind(str(uds) if uds else (host, port), _Handler)
        self._server.daemon_threads, self._server.stand_in = True, self
        self.url = "http://localhost" if uds else f"http://{host}:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        """As when its processes end, all its connections close."""
        self._server.shutdown()
        self._server.server_close()
        for connection in self.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for receiver in self.receivers:
            receiver.forget_weights(from_own_files=True)

    def answer(self, route, query, body, headers):
        if self._token and headers.get("Authorization") != f"Bearer {self._token}":
            return 401, {"error": "Unauthorized"}
        self.calls.append((route, query))
        if route in self.before and (instead := self.before[route](body)):
            return instead
        if not hasattr(self, f"route_{route}"):
            return 404, {"detail": "Not Found"}
        answer = getattr(self, f"route_{route}")(query, body)
        return answer if isinstance(answer, tuple) else (200, answer)

    @property
    def routes(self):
        return [route for route, _ in self.calls]

    def answered(self, operation):
        """An event that is set when it has next answered a request for this operation."""
        return self.on_answer.setdefault(operation, threading.Event())

    def fail_on(self, name, worker=0, message=None, times=math.inf):
        """Make a worker raise whenever it has loaded a tensor of this name."""
        raised = []

        def on_bucket(number, weights):
            if number == worker and name in dict(weights) and len(raised) < times:
                raised.append(name)
                raise ValueError(message or f"cannot load {name}")

        self.on_bucket = on_bucket

    def fail_once_on(self, name, worker=0):
        self.fail_on(name, worker, times=1)

    def _serve_again(self):
        self.served_as.append(self.version)
        self.paused = False
        self.served.append([dict(weights) for weights in self.weights])

    def _take(self, worker, address, into):
        def choose(catalogue, only):
            fills_all = self._parameters and only is None and self._parameters <= set(catalogue.names)
            want = self.wants[worker] and Want.of(catalogue, self.wants[worker])
            float16 = mask_of(catalogue.find(self.float16))
            return Choice(want, Needs(fills_all=fills_all, float16=float16, tied=self.tied))

        def run(bucket):
            self.written_while_serving |= not self.paused
            into.update(fingerprints(weights := bucket.weights()))
            self.on_bucket(worker, weights)

        return self.receivers[worker].receive(address, None, Loader(choose, run, lambda: None, self._survey))

    def _survey(self, catalogue, only):
        return Needs()

    def _on_all_workers(self, work):
        """Each one's error, or None."""
        with ThreadPoolExecutor(len(self.weights)) as pool:
            return [future.exception() for future in [pool.submit(work, n) for n in range(len(self.weights))]]

    def route_update_weight_version(self, query, body):
        self.version = body["new_version"]


def description(holding, device_id, **fields):
    plain = {"release": "0.32.0", "steps_on_demand": True, "asleep": False, "quantised": False, "multimodal": False}
    plain |= {"lockstep": None, "stale_connectors": [], "shared_connectors": [], "pauses_in_core": True}
    plain |= {"build": BUILD}
    return Description(
        holding=holding, is_torn=not holding.is_whole, device_id=device_id, **plain | fields
    ).model_dump()


def operation_in(request):
    """What a request's body, or the addresses in it, ask workers to do. None for any other request."""
    found = re.search(r"operation=(\w+)", str(request))
    return found and found[1]


class Vllm(StandIn):
    """`described` has fields of its workers' descriptions. A request is in flight while `idle` is not set.

    In `calls` and `before`, the plug-in's pause counts as the route "pause", and one that only ends a drain does not.
    """

    extension = EXTENSION
    has_plugin = False
    quantised = False
    asleep = frozenset()

    def __init__(self, *args, **options):
        self.described, self.idle = {}, threading.Event()
        self.idle.set()
        self.has_rejected = False  # Whether it has ever answered new requests with 503, as vLLM does from 0.35 on.
        self._drain = None
        super().__init__(*args, **options)

    def answer(self, route, query, body, headers):
        if route == "collective_rpc" and PAUSE in (body["method"], *body.get("args", ())):
            assert self.described.get("pauses_in_core", True)
            route, query = "pause", {"mode": body["args"][-1], "by": "plug-in"}
        elif (route, query) == ("pause", {"mode": "keep", "clear_cache": "false"}):
            route = "stop_draining"
        return super().answer(route, query, body, headers)

    def route_health(self, query, body):
        pass

    def route_version(self, query, body):
        return {"version": self.described.get("release", "0.32.0")}

    def route_server_info(self, query, body):
        parallel = {"worker_extension_cls": self.extension, "world_size": len(self.weights), "data_parallel_size": 1}
        return {"vllm_config": {"parallel_config": parallel}}

    def route_weight_info(self, query, body):
        return {"weight_version": self.version}

    def route_is_sleeping(self, query, body):
        return {"is_sleeping": self.paused}

    def route_pause(self, query, body):
        self.has_rejected |= query["mode"] != "keep" and "by" not in query
        self._pause(query["mode"])

    def route_stop_draining(self, query, body):
        self._pause("keep")

    def _pause(self, mode):
        self.paused = True
        drain = self._drain = object() if mode == "wait" else None
        while drain and self._drain is drain and not self.idle.wait(0.01):
            pass
        if self._drain is drain:
            self._drain = None

    def route_resume(self, query, body):
        assert not self.asleep
        return self._resume()

    def _resume(self):
        if self._drain:  # A data-parallel mixture of experts answers so.
            return 500, {"error": "its pause is still under way"}
        return self._serve_again()

    def route_reset_prefix_cache(self, query, body):
        return {"success": True}

    def route_sleep(self, query, body):
        self._pause(query.get("mode"))
        if query.get("level") != "0":
            self.asleep = {"weights", "kv_cache"}

    def route_wake_up(self, query, body):
        self.asleep = self.asleep - {query["tags"]} if query else set()
        return None if self.asleep else self._resume()

    def route_collective_rpc(self, query, body):
        if body["method"] == "__dir__":
            return {"results": [["worker", *[DISPATCHER] * self.has_plugin]] * len(self.weights)}
        if self.has_plugin and not self.extension:
            assert body["method"] == DISPATCHER
            body = {"method": body["args"][0], "args": body["args"][1:]}
        if body["method"] == "checkpoint_engine_describe":
            fields = {"quantised": self.quantised, **self.described}
            return {"results": [description(*worker, **fields) for worker in self._workers()]}
        if body["method"] == "checkpoint_engine_drained":
            return {"results": [None] * len(self.weights)}
        if body["method"] == "checkpoint_engine_state":
            return {"results": [state_of(holding.worker, holding.is_whole) for holding, _ in self._workers()]}
        if body["method"] == "checkpoint_engine_free_adapters":
            return {"results": [[] for _ in self.receivers]}
        assert body["method"] == "update_weights_from_ipc"
        return {"results": [{"error": repr(error)} if error else {} for error in self._load(*body["args"])]}

    def _workers(self):
        """The record and the device id of each worker whose answers come back."""
        return [(receiver.record.holding, None) for receiver in self.receivers]

    def _load(self, handles):
        assert "weights" not in self.asleep or operation_in(handles) in OPENING
        addresses = list(dict(handles).values())
        return self._on_all_workers(lambda worker: self._take(worker, addresses[worker], self.weights[worker]))


class Replica(Vllm):
    """One of `group`, a `threading.Barrier`: the data-parallel replicas of a mixture of experts, each with a server.

    None pauses or resumes until all are asked to.
    """

    def __init__(self, group, **options):
        super().__init__(**options)
        self._group = group
        self.described["lockstep"] = Lockstep(address=f"127.0.0.1:{id(group)}", workers=group.parties)

    def _pause(self, mode):
        self._group.wait()
        super()._pause(mode)

    def _resume(self):
        self._group.wait()
        return super()._resume()


class Fp8Vllm(Vllm):
    """It needs the tensor "w" in FP8."""

    format = Fp8Format(4, 3, "_scale")

    quantised = True

    def _survey(self, catalogue, only):
        return Needs(fp8=(Fp8Tensors.of(self.format, [catalogue.index["w"]]),))


class VllmProcess:
    """A `Vllm` in a process of its own, which a test can kill, freeze or put on another host."""

    def __init__(self, actors, workers=1, kind=Vllm, **options):
        self.actor = actors.start()
        self.url = self.actor.run(lambda state: vars(state).setdefault("server", kind(workers, **options)).url)

    def run(self, function):
        return self.actor.run(lambda state: function(state.server))

    def signal_at(self, moment, number):
        """It signals itself at its next bucket, or at its next request to a route."""

        def arm(server):
            once = threading.Lock()

            def strike(*_):
                if once.acquire(blocking=False):
                    os.kill(os.getpid(), number)

            if moment == "bucket":
                server.on_bucket = strike
            else:
                server.before[moment] = strike

        self.run(arm)

    @property
    def state(self):
        return self.run(lambda server: (server.weights, server.version, server.paused))


class Sglang(StandIn):
    """In `calls` and `before`, each of the plug-in's methods counts as a route, under the name that it has for vLLM.

    With an `admin_key` it guards routes as SGLang 1.0 does; an empty one stands for a server that was given none.
    `described` has fields of its workers' descriptions.
    """

    def __init__(self, workers=1, admin_key=None, **options):
        self._admin_key, self._is_held, self.described = admin_key, False, {}
        self.drafts = [{} for _ in range(workers)]
        self.flushes = 0
        super().__init__(workers, **options)

    def answer(self, route, query, body, headers):
        if self._admin_key == "":
            return 403, {"error": "Forbidden"}
        if self._admin_key and headers.get("Authorization") != f"Bearer {self._admin_key}":
            return 401, {"error": "Unauthorized"}
        if f"/{route}" != ROUTE:
            return super().answer(route, query, body, headers)
        route = "update_weight_version" if body["method"] == "set_version" else body["method"]
        status, answer = super().answer(route, query, body, headers)
        return status, {"result": answer} if status == 200 else answer

    def route_describe(self, query, body):
        plain = {"device_id": None, "quantised": False, "asleep": False, "shared_caches": [], "refusal": ""}
        fields = plain | {"is_held": self._is_held} | self.described
        workers = [{"holding": receiver.record.holding.model_dump(), **fields} for receiver in self.receivers]
        return {"release": "1.0.1", "build": BUILD, "version": self.version, "paused": self.paused, "workers": workers}

    def route_states(self, query, body):
        return [
            state_of(receiver.record.holding.worker, receiver.record.holding.is_whole) for receiver in self.receivers
        ]

    def route_pause(self, query, body):
        self._is_held |= not self.paused
        self.paused = True

    def route_resume(self, query, body):
        if self._is_held or not self.paused:
            self._is_held = False
            self._serve_again()

    def route_update_weight_version(self, query, body):
        (self.version,) = body["arguments"]

    def route_load(self, query, body):
        addresses = list(body["arguments"][0].values())
        errors = self._on_all_workers(lambda worker: self._take(worker, addresses[worker], self.weights[worker]))
        return next(((409, repr(error)) for error in errors if error), None)

    route_ask = route_load

    def route_update_weights_from_ipc(self, query, body):
        """Without the plug-in, SGLang's hook calls its address once for the model and once for the draft model."""

        def work(worker):
            for models in (self.weights, self.drafts):
                self._take(worker, body["zmq_handles"][f"CPU-{worker}"], models[worker])

        if errors := [error for error in self._on_all_workers(work) if error]:
            return 400, {"success": False, "message": f"IPC weight update failed: {errors[0]}"}
        self.flushes += body["flush_cache"]
        return {"success": True, "message": "Succeeded to update model weights."}


def client_of(server):
    return (SglangEngine if isinstance(server, Sglang) else VllmEngine)(server.url)
