"""Checkpoints by name: what this rank holds of each, and what all ranks have agreed on."""
