"""`publish`, at once or in the background, and `update` for any target."""
