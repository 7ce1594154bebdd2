"""What tensors there are, where their pieces lie, and how to move them. Pure: no I/O."""
