"""The rank's side of an update: it plans the steps, fills the ring and offers buckets to its worker."""
