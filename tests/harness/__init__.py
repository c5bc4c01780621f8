"""Runs test functions on every rank of a job. See tests/conftest.py."""

import os
import sys

# The tests start thousands of processes. These make each start sooner, if they come before NumPy.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
