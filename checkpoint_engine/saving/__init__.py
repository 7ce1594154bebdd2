"""Saving a checkpoint in the background, whole or as a delta: the rank's side."""
