"""What runs inside the processes of inference engines. The trainer's side of them is in `fleet/`."""
