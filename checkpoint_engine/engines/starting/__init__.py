"""How the workers of a new engine load the newest version of a running job, with no call from its trainer."""
