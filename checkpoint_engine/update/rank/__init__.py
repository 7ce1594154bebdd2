"""The rank's end of an update: its sessions with workers, and the steps that all ranks take together."""
