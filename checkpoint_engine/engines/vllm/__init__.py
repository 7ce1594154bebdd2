"""vLLM: the client that a rank uses, and the receiver that runs in vLLM's workers."""
