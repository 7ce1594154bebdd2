"""The protocol of an update. `rank/` and `worker/` are its two ends, and share only the modules here."""
