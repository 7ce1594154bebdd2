"""Give a checkpoint to running vLLM or SGLang servers.

    torchrun --nproc-per-node 8 examples/update.py --checkpoint-path /models/mine --endpoint http://localhost:19730

Start one rank for each of the engines' workers. `--help` lists the flags, and `checkpoint-engine update` is the same.
"""

import sys

from checkpoint_engine.cli import main

if __name__ == "__main__":
    sys.exit(main(["update", *sys.argv[1:]]))
