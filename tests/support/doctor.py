"""Run `checkpoint-engine doctor --endpoint` in this process."""

import io
import json
from contextlib import redirect_stdout

from checkpoint_engine.cli import main


def doctor(url, *options):
    """The exit status and the findings."""
    with redirect_stdout(io.StringIO()) as output:
        status = main(["doctor", "--json", "--device", "cpu", "--endpoint", url, *options])
    return status, json.loads(output.getvalue())
