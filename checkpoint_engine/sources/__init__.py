"""Where a checkpoint's tensors come from: memory, shards, files and folders."""
