"""`python -m checkpoint_engine` takes a command, and without one it is `serve`."""

import sys

from checkpoint_engine.cli import COMMANDS, main

if __name__ == "__main__":
    arguments = sys.argv[1:]
    sys.exit(main(arguments if arguments[:1] and arguments[0] in COMMANDS else ["serve", *arguments]))
