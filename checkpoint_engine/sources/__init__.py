"""Where a checkpoint's tensors come from. The modules here are what `memory/` and `files/` have in common."""
