"""What the tests of commands share."""

import sys
from pathlib import Path

COMMAND = Path(sys.executable).with_name("checkpoint-engine")
