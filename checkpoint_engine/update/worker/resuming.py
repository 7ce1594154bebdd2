"""Let an engine serve again after the trainer that paused it has gone. Its own worker sends it the requests."""

import logging
import time
from collections.abc import Callable
from typing import Any

from checkpoint_engine.base import http
from checkpoint_engine.errors import CheckpointEngineError
from checkpoint_engine.update.address import Contact
from checkpoint_engine.update.messages import HttpStep, WayBack

logger = logging.getLogger(__name__)

_GRACE_S = 0.25  # For a request that the trainer had just sent.
_TIMEOUT_S = 60.0


def resume_engine(contact: Contact, way_back: WayBack, require_writer: Callable[[], None]) -> None:
    """It does nothing unless the probe finds this worker's own engine, and stops if another trainer takes over."""

    def send(step: HttpStep) -> dict[str, Any]:
        require_writer()
        method, path = step.route.split()
        return http.send(method, contact.url + path, step.body, _TIMEOUT_S, contact.uds, contact.headers)

    time.sleep(_GRACE_S)
    try:
        answer = send(way_back.probe)
        if any(answer.get(key) != value for key, value in way_back.expected.items()):
            logger.error("the trainer has gone, and the engine stays paused: another worker's weights may have changed")
            return
        for step in way_back.steps:
            send(step)
        logger.warning("the trainer has gone while the weights were whole, so the engine goes on as it was")
    except CheckpointEngineError as error:
        logger.error("the trainer has gone, and the engine may stay paused: %s", error)
