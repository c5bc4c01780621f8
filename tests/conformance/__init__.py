"""One suite for every backend, with NumPy as the oracle. See tests/conftest.py for `comm`."""
