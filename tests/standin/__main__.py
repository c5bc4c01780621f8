"""Runs a command on the stand-in GPU, with the NCCL that PYNCCL_TEST_NCCL chooses.

PYNCCL_TEST_NCCL=wheel PYTHONPATH=tests python -m standin pynccl run -n 3 script.py
"""

import os
import sys

from . import environment, why_not

if len(sys.argv) < 2:
    sys.exit(__doc__)
if reason := why_not():
    sys.exit(f"cannot run: {reason}")
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
