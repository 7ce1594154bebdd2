"""Two ranks, and what the tests at TP=2 share."""

import os
from unittest.mock import patch

from checkpoint_engine import VllmEngine
from checkpoint_engine.transports.ring.messages import Filled
from checkpoint_engine.update.rank.session import Session
from tests.support.jobs import Job, bucket_setting
from tests.vllm import models

MIDWAY = 8  # A bucket.


class Ranks:
    def __init__(self, actors, folder):
        # A bucket takes k or v, but not both.
        self.job = Job(actors, 2, env=bucket_setting(40_000), workers=[None] * 2)
        self._folder = folder
        self._count = 0

    def outcomes(self, seed, target, change=lambda tensors: tensors, route="streamed", fails_at=None, **options):
        """Publish, with each rank giving half of the tensors. `target` may be a server.

        The first rank fails once, in place of handing over the bucket numbered `fails_at`.
        """
        self._count += 1
        folder, name = self._folder, f"update-{self._count}"
        target = VllmEngine(target.url) if hasattr(target, "url") else target

        def publish(state):
            os.environ["PS_ROUTE"] = route
            tensors = list(change(models.weights(folder, seed)).items())
            half = len(tensors) // 2
            send, faults = Session.send, [] if state.rank else [fails_at]

            def faulty(session, message, *frames):
                if isinstance(message, Filled) and message.index in faults:
                    raise OSError(f"bucket {faults.pop()} is lost")
                return send(session, message, *frames)

            with patch.object(Session, "send", faulty):
                return state.ps.publish(name, tensors[half:] if state.rank else tensors[:half], target, **options)

        return self.job.outcomes(publish)

    def publish(self, *args, **options):
        (report, error), (_, other_error) = self.outcomes(*args, **options)
        if error or other_error:
            raise error or other_error
        return report

    def error(self, *args, **options):
        (_, error), (_, other_error) = self.outcomes(*args, **options)
        assert error is not None
        assert str(error) == str(other_error)
        return error


def cut_short(tensors):
    """Only the second worker finds that its part of one tensor is missing."""
    name = "model.layers.1.self_attn.v_proj.weight"
    return {**tensors, name: tensors[name][:32]}
