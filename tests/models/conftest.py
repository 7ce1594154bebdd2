from tests.support.fixtures import two, vllm  # noqa: F401
