"""The worker's end of an update: its session with a rank, and its record of what it holds."""
