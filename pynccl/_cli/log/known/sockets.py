"""TCP and Unix sockets, which every job uses to start, and the choice of a network."""

from __future__ import annotations

from .topic import Ending, Role, Topic

_CONNECT = r"(?:[cC]onnect to \S{1,100} (?:failed|returned)|socketPollConnect)"
_CONNECT_TITLE = "A rank could not connect to another"

TOPICS = (
    Topic(
        "network-not-found",
        r"Error: network .{1,60} not found",
        "The network that was asked for is not there",
        "NCCL_NET, or the communicator's netName, names a network that did not load. Put its "
        "plugin (libnccl-net.so) on LD_LIBRARY_PATH and check the name's spelling, or unset "
        "NCCL_NET to let NCCL choose.",
    ),
    Topic(
        "plugin-failed",
        r"Failed to initialize any NET plugin",
        "No network could be started",
        "If NCCL_NET is set, only that network is tried: check that its plugin is on "
        "LD_LIBRARY_PATH and sees its devices, or unset it. If not, even sockets failed, so check "
        "NCCL_SOCKET_IFNAME.",
    ),
    Topic(
        "no-interface",
        r"no (?:socket )?interface found|No usable listening interface|No IP interface found"
        r"|No interface found in the same subnet|verify NCCL_OOB_NET_IFNAME",
        "NCCL found no network interface",
        "NCCL_SOCKET_IFNAME must match an interface that is up, on every node. `ip address` lists "
        "them.",
    ),
    Topic(
        "name-lookup",
        r"error encountered when getting address info",
        "A machine's name could not be resolved",
        "Check the name in NCCL_COMM_ID with `getent hosts NAME` on that machine.",
    ),
    Topic(
        "bind-failed",
        r"Call to (?:bind|listen) failed|Binding to socket \S{1,200} failed",
        "NCCL could not listen on its address",
        "Another process has the port (see NCCL_COMM_ID), the machine has run out of ports, or the "
        "address is not one of its own. Look for processes left from an earlier job.",
    ),
    Topic(
        "connect-failed",
        _CONNECT + r".{0,60}Connection refused",
        _CONNECT_TITLE,
        "Nothing was listening at that address. Usually the other rank has exited, so read its "
        "output. If the address is a loopback or Docker one, set NCCL_SOCKET_IFNAME to an "
        "interface that the nodes share.",
        waits=True,
    ),
    Topic(
        "connect-failed",
        _CONNECT + r"|exceeded (?:retries|timeouts|error retry)|Call to connect failed",
        _CONNECT_TITLE,
        "The other rank has exited, a firewall is in the way, or NCCL chose an interface that the "
        "nodes do not share. Compare the address with your network, and set NCCL_SOCKET_IFNAME.",
        waits=True,
    ),
    Topic(
        "stray-connection",
        r"wrong magic",
        "Something else connected to one of NCCL's ports",
        "NCCL dropped the connection. It came from a port scanner, a health check or a rank of "
        "another job. If init hangs, check that all ranks have the same unique id and version.",
        Ending.GOES_ON,
    ),
    Topic(
        "version-mismatch",
        r"socketFinalizeAccept.{0,100}wrong type",
        "A connection came from a rank that speaks another protocol",
        "Check that all ranks load the same NCCL, and choose the same network.",
    ),
    Topic(
        "peer-closed",
        r"Connection (?:closed by (?:remote )?peer|reset by peer)|Broken pipe",
        "Another rank closed its connection",
        "This is usually the effect and not the cause. Look for the first error of the rank at "
        "that address, and for a process that was killed, for instance for lack of memory.",
        role=Role.EFFECT,
    ),
    Topic(
        "connection-lost",
        r"Call to (?:recv|send|write).{0,120}(?:Connection timed out|No route|Network is)",
        "A connection broke while it was in use",
        "The other machine went down, or a firewall dropped a connection that was idle. Check "
        "that machine first.",
        waits=True,
    ),
    Topic(
        "proxy-failed",
        r"Proxy Call to rank|Failed to execute operation|Error encountered progressing operation"
        r"|Socket recv failed while polling|ncclProxy\w{1,30} call to .{0,80}failed"
        r"|UDS: (?:Sending|Receiving) data|socket progress error",
        "NCCL's helper thread on this machine failed",
        "This follows another failure. Look for an earlier warning or an exit, on any rank of "
        "that machine.",
        role=Role.ECHO,
    ),
    Topic(
        "teardown",
        r"\[Service thread\] (?:Accept failed|Could not receive type)|^commReclaim|^commDestroySync"
        r"|is in abort state|Failed to set CUDA (?:device|context)",
        "NCCL was shutting down",
        "",
        Ending.EITHER,
        Role.ECHO,
    ),
)
