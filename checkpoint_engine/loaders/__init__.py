"""Code that writes buckets into a worker's tensors, whatever engine or module they belong to."""
