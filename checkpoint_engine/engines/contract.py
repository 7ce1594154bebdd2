"""The names that a trainer and any engine's processes must agree on."""

INITIAL = "default"
"""An engine's weight version before its first update."""
INCOMPLETE = "incomplete"
"""An engine's weight version during an update, and after one that could not be undone."""
REMOTE = "remote-"
"""With a number, what stands in place of a device id beside the address for remote workers."""
