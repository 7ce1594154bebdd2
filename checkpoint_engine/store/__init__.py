"""One rank's checkpoints: the segments that hold them, the pool, and leases."""
