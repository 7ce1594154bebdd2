"""Saving a checkpoint in the background, whole or as a delta, and reading one without a server."""
