"""Copy checkpoints from one job to another, whole or as deltas."""
