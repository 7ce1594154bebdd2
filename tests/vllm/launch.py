"""Start real vLLM servers: one for each line of standard input, forked after the long imports."""

from importlib import import_module

from tests.support.forking import fork_servers

if __name__ == "__main__":
    for name in ("entrypoints.cli.serve", "entrypoints.cli.benchmark.main", "entrypoints.cli.run_batch"):
        import_module(f"vllm.{name}")
    fork_servers("vllm.entrypoints.cli.main")
