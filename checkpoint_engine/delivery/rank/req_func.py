"""Run the caller's `req_func`, which may block until the update ends, or return at once."""

import threading
from collections.abc import Callable

from checkpoint_engine.cluster.call import Call
from checkpoint_engine.errors import Failure, Fault

Paths = list[tuple[str, str]]
ReqFunc = Callable[[Paths], object]


class ReqFuncThread:
    def __init__(
        self, call: Call, req_func: ReqFunc, paths: Paths, check_worker: Callable[[], None], name: str
    ) -> None:
        self.returned = False
        self._call = call
        self._check_worker = check_worker
        self._error: BaseException | None = None
        # A daemon: one that never returns must not keep the process from exiting.
        self._thread = threading.Thread(target=self._run, args=(req_func, paths), name=name, daemon=True)
        self._thread.start()

    def _run(self, req_func: ReqFunc, paths: Paths) -> None:
        try:
            req_func(paths)
        except BaseException as error:
            self._error = error
        self.returned = True
        self._call.control.wake()

    def listen(self) -> None:
        if self._error is not None:
            self._check_worker()  # If that has died, this error is only the echo.
            raise Fault(Failure.caught(self._error, self._call.rank, "req_func", self._call.step)) from self._error

    def tick(self) -> None:
        pass

    def join(self) -> None:
        if self.returned:
            self._thread.join()
