"""The worker's side of an update: it opens the memory that its rank offers, and hands buckets to a loader."""
