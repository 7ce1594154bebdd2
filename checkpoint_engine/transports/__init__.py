"""How a checkpoint's bytes reach a worker."""
