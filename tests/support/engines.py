"""What the tests of every real engine share."""

from unittest.mock import patch

A, B = 0, 1  # Seeds of weights.


def losing_one_answer(engine):
    """A patch under which the engine's next load takes place, and then seems to have failed."""
    load, errors = engine.load, [OSError("lost")]

    def load_and_fail(*args):
        load(*args)
        if errors:
            raise errors.pop()

    return patch.object(engine, "load", load_and_fail)
