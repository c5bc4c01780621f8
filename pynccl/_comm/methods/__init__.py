"""The calls of a `Communicator`, by job: their types and help texts. `call` does the work."""
