"""The entry to a worker's end of an update: it finds the session that a call belongs to, or opens one."""

from checkpoint_engine.errors import ProtocolError
from checkpoint_engine.update.address import OPENING, Address
from checkpoint_engine.update.record import Record
from checkpoint_engine.update.worker import links
from checkpoint_engine.update.worker.loader import Loader
from checkpoint_engine.update.worker.session import Session
from checkpoint_engine.update.worker.written import Written

_CLOSING_S = 1.0


class Receiver:
    """One worker of an engine. It must live as long as the worker's weights, since it has their record."""

    def __init__(self) -> None:
        self.record = Record()
        self._written = Written()

    def receive(self, handle: str, device_index: int | None, loader: Loader) -> str:
        """Answer one call of the engine's. Returns the version that was loaded, or nothing if the call loads none."""
        address, session = Address.parse(handle), self.record.writer
        if isinstance(session, Session) and session.address.server == address.server:
            if session.address.ticket == address.ticket and address.operation != "update":
                return session.serve(address.operation, loader)
            session.ended.wait(_CLOSING_S)  # The rank's last session is closing, and its link has all that was cached.
        if address.operation not in (*OPENING, "update"):
            raise ProtocolError(
                "this worker did not begin the update: its engine has restarted, another trainer has taken over, or "
                "the URL is a load balancer's (then pass each replica's own URL)"
            )
        return Session(address, device_index, self.record, self._written, kept=True).serve(address.operation, loader)

    def forget_weights(self, from_own_files: bool) -> None:
        """Call this when the engine has replaced the weights by its own means."""
        self.record.replace(from_own_files)
        self._written = Written()
        links.start_afresh(self.record)


def receive(handle: str, device_index: int | None, loader: Loader) -> str:
    """Take one update that a `req_func` has asked for, in a worker that keeps no record. Returns its version."""
    address = Address.parse(handle)
    if address.operation != "update":
        raise ProtocolError("this worker can take updates from a req_func, but is not one of a supported engine")
    return Session(address, device_index, Record(), Written(), kept=False).serve("update", loader)
