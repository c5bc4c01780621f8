"""What `pynccl explain` and a notebook say about a schedule: its steps, its cost and its time."""
