"""A worker returns its errors to its engine as text, since raising one could kill the engine."""

import logging
import traceback

from checkpoint_engine.base.http import redact
from checkpoint_engine.errors import CheckpointEngineError

logger = logging.getLogger(__name__)


def log_failure(error: Exception) -> str:
    """Returns the text for the trainer. It has a traceback only if the error is not one that this package explains."""
    trace = redact("".join(traceback.format_exception(error)))
    logger.error("the weight update failed:\n%s", trace)
    if not isinstance(error, CheckpointEngineError):
        return trace
    text = f"{type(error).__name__}: {error}"
    if error.failures and isinstance(error.__cause__, CheckpointEngineError) and error.__cause__.failures:
        text += f". {error.__cause__}"  # After a worker's failure, the error itself only says that there was one.
    return redact(text)
