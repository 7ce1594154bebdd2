"""A caller's tensors in memory as pieces of a checkpoint, and the programs that read them."""
