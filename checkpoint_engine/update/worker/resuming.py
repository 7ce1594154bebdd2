"""Let an engine serve again after the trainer that paused it has gone. Its own worker sends it the requests."""

import logging
import time
from typing import Any

from checkpoint_engine.base import http
from checkpoint_engine.errors import CheckpointEngineError
from checkpoint_engine.update.address import Contact
from checkpoint_engine.update.messages import HttpStep, ResumePlan
from checkpoint_engine.update.record import Record, ReplacedError

logger = logging.getLogger(__name__)

_GRACE_S = 0.25  # For a request that the trainer had just sent.
_TIMEOUT_S = 60.0


def resume_engine(contact: Contact, resume_plan: ResumePlan, record: Record, writer: object) -> None:
    """Send the plan's requests to the engine, and then release the record.

    No step is sent unless the probe finds this worker's own engine, or after another trainer has taken over.
    """

    def send(step: HttpStep) -> dict[str, Any]:
        method, path = step.route.split()
        with record.resuming:
            record.require_writer(writer)
            return http.send(method, contact.url + path, step.body, _TIMEOUT_S, contact.uds, contact.headers)

    time.sleep(_GRACE_S)
    try:
        answer = send(resume_plan.probe)
        if any(answer.get(key) != value for key, value in resume_plan.expected.items()):
            logger.error("the trainer has gone, and the engine stays paused: another worker's weights may have changed")
            return
        for step in resume_plan.steps:
            send(step)
        logger.warning("the trainer has gone while the weights were whole, so the engine goes on as it was")
    except ReplacedError:
        logger.info("the trainer has gone, and a newer update has taken over the engine")
    except CheckpointEngineError as error:
        logger.error("the trainer has gone, and the engine may stay paused: %s", error)
    finally:
        record.release(writer)
