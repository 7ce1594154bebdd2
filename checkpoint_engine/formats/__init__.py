"""The formats of saved folders, deltas and patches, shared by their writers and readers. Nothing here imports torch."""
