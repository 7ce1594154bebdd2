"""Runs in vLLM's venv. It serves each folder with dummy weights, prints the URLs, and ends at a line of input."""

import sys
from contextlib import ExitStack, closing
from pathlib import Path

from tests.vllm.servers import DUMMY, WITH_EXTENSION, Server

if __name__ == "__main__":
    with ExitStack() as stack:
        flags = (*DUMMY, *WITH_EXTENSION, "--max-model-len", "256", "--dtype", "bfloat16")
        servers = [stack.enter_context(closing(Server(Path(folder), folder, *flags))) for folder in sys.argv[1:]]
        print(*(server.wait().url for server in servers), flush=True)
        sys.stdin.readline()
