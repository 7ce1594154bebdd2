"""The trainer's side of engines: their clients, pairing workers with ranks, rolling updates and recovery."""
