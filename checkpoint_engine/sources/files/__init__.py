"""Readers of checkpoints on disk: safetensors and `torch.save` files, model and DCP folders, and deltas."""
