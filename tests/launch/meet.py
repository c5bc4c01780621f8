"""Goes as far as the rendezvous, for CPUs on two machines that have no MPI to go on with.

Each rank prints the hosts of all, in rank order.
"""

import socket
import sys

from pynccl._launch import launchers, rendezvous

meeting = rendezvous.open_rendezvous(launchers.detect(), None, 20)
reply = meeting.exchange(
    {"host": socket.gethostname()},
    lambda messages: {"hosts": " ".join(message["host"] for message in messages)},
)
sys.stdout.write(reply["hosts"] + "\n")
