"""Runs test functions on every rank of a job. See tests/conftest.py."""
