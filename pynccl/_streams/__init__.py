"""Streams and their tasks, and memory that outlives the tasks on it."""
