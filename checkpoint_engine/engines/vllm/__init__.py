"""What runs inside vLLM: its plug-in, the receiver in each worker, and middleware for its server."""
