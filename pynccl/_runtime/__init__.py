"""Memory, copies, streams, events and the local fold, on a GPU or on the CPU."""
