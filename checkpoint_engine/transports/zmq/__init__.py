"""Workers that have no rank on their device read the ranks' host memory, over ZeroMQ where they cannot map it."""
