"""How a checkpoint's bytes reach a worker. `base.py` is the interface, and each folder is one transport."""
