"""A worker returns its errors to its engine as text, since raising one could kill the engine."""

import logging
import traceback

from checkpoint_engine.base.http import redact

logger = logging.getLogger(__name__)


def log_failure(error: Exception) -> str:
    text = redact("".join(traceback.format_exception(error)))
    logger.error("the weight update failed:\n%s", text)
    return text
