"""All that differs between vLLM's releases."""
