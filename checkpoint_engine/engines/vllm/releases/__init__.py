"""All that this package uses of vLLM's insides, and all that differs between vLLM's releases."""
