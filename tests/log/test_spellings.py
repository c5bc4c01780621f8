"""Each message that is understood, in each spelling that NCCL has had for it."""

import pytest
from log.support import info, report_of, warn


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("Trees [0] 2->4->5/6/-1 [1] -1->4->5/-1/-1", id="2.4"),
        pytest.param(
            "Trees [0] 5/6/-1->4->2|2->4->5/6/-1 [1] 5/-1/-1->4->-1|-1->4->5/-1/-1", id="2.5"
        ),
        pytest.param("Trees [0] 5/6/-1->4->2 [1] 5/-1/-1->4->-1", id="2.8"),
        pytest.param("Tree 0 : 2 -> 4 -> 5/6/-1\nTree 1 : -1 -> 4 -> 5/-1/-1", id="graph"),
    ],
)
def test_trees_point_the_same_way_in_every_version(text):
    (communicator,) = report_of([*map(info, text.splitlines())])["communicators"]
    assert [(tree["channels"], dict(tree["parents"])) for tree in communicator["trees"]] == [
        ([0], {4: 2, 5: 4, 6: 4}),
        ([1], {4: -1, 5: 4}),
    ]


def test_a_trees_line_that_fills_nccls_buffer_loses_its_last_entry():
    text = "Trees" + "".join(f" [{channel}] 101/-1/-1->100->123" for channel in range(40))
    (communicator,) = report_of([info(text[:-1])])["communicators"]
    (tree,) = communicator["trees"]
    assert (tree["channels"], tree["parents"]) == ([*range(39)], [[100, 123], [101, 100]])


@pytest.mark.parametrize(
    ("text", "ranks", "complete"),
    [
        ("Channel 01 :    0   2   1", [0, 2, 1], None),
        ("Channel 01/04 :    0   2   1", [0, 2, 1], None),
        ("Channel 01/04 :  0 12 11 ...", [0, 12, 11], False),
        ("Channel 01/04 :  0 12 11 2...", [0, 12, 11], False),
        ("Channel 01/04 : 0 1 10 1", [0, 1, 10], False),
        ("Ring 01 : 7 -> 3 -> 5", [7, 3, 5], False),
    ],
)
def test_rings(text, ranks, complete):
    (communicator,) = report_of([info(text)])["communicators"]
    assert communicator["rings"] == [
        {"channels": [1], "pieces": [ranks], "complete": complete, "disputed": False}
    ]


@pytest.mark.parametrize(
    ("text", "name", "devices", "direct", "pxn"),
    [
        ("Ring 00 : 0 -> 9 via P2P/common device", "P2P/common device", [], 0, 0),
        ("Ring 00 : 0[0] -> 9[1] via direct shared memory", "SHM", [], 0, 0),
        ("Ring 00 : 0 -> 9 [send] via NET/IB/2/GDRDMA", "NET/IB", [2], 1, 0),
        ("Ring 00 : 0[3b000] -> 9[af000] via P2P/IPC", "P2P/IPC", [], 0, 0),
        ("Channel 00 : 0[3b000] -> 9[af000] [receive] via NET/Socket/0", "NET/Socket", [0], 0, 0),
        ("Channel 00 : 0[3b000] -> 9[af000] via P2P/indirect/4[5e000]", "P2P/indirect", [], 0, 0),
        ("Channel 00 : 0[0] -> 9[1] via SHM/direct/direct", "SHM", [], 0, 0),
        ("Channel 00 : 0[0] -> 9[1] via SHM/direct", "SHM", [], 0, 0),
        ("Channel 00/0 : 0[0] -> 9[1] via P2P/direct pointer/read", "P2P/direct pointer", [], 0, 0),
        ("Channel 00/1 : 0[0] -> 9[1] via P2P/MNNVL/CE", "P2P/MNNVL", [], 0, 0),
        ("Channel 00/1 : 0[0] -> 9[1] [send] via NET/IB/3(2)/GDRDMA/Shared", "NET/IB", [3], 1, 1),
        (
            "Channel 00/0 : 0[0] -> 9[1] [send] via NET/AWS Libfabric/1",
            "NET/AWS Libfabric",
            [1],
            0,
            0,
        ),
        (
            "Channel 00/0 : 0[0] -> 9[1] [receive] via NET/IB/0/GDRDMA(PCI)/flush=x",
            "NET/IB",
            [0],
            1,
            0,
        ),
    ],
)
def test_connections(text, name, devices, direct, pxn):
    report = report_of([info(text)])
    assert report["communicators"] == []  # not mistaken for a ring
    assert report["transports"] == [
        {
            "name": name,
            "lines": 1,
            "gpu_direct_lines": direct,
            "pxn_lines": pxn,
            "devices": devices,
            "pairs": [[0, 9]],
        }
    ]


@pytest.mark.parametrize("start", ["Coll 01", "CollNet 01", "CollNet 01/0"])
def test_collnet_connections_have_no_peer(start):
    report = report_of([info(f"{start} : 3 [send] via COLLNET/SHARP/0/GDRDMA")])
    (transport,) = report["transports"]
    assert (transport["name"], transport["gpu_direct_lines"]) == ("COLLNET/SHARP", 1)
    assert transport["pairs"] == []


@pytest.mark.parametrize(
    "text",
    [
        "comm 0xa0 rank 2 nranks 6 cudaDev 0 nvmlDev 0",
        "comm 0xa0 rank 2 nranks 6 cudaDev 0 nvmlDev 0 - Init COMPLETE",
        "comm 0xa0 rank 2 nranks 6 cudaDev 0 busId 3b000 - Init COMPLETE",
        "comm 0xa0 rank 2 nranks 6 cudaDev 0 busId 3b000 commId 0x1f - Init COMPLETE",
        "[Rank 2] ncclCommInitAll comm 0xa0 rank 2 nranks 6 cudaDev 0 nvmlDev 0 busId 3b000 "
        "commId 0x1f - Init START",
        "ncclCommSplit comm 0xa0 rank 2 nranks 6 cudaDev 0 nvmlDev 0 busId 3b000 parent 0x90 "
        "color 1 key 2- Init START",
        "ncclCommSplit comm 0xa0 rank 2 nranks 6 cudaDev 0 nvmlDev 0 busId 3b000 commId 0x1f "
        "parent 0x90 childCount 1 color 1 key 2 - Init START",
        "comm 0xa0 rank 2 nRanks 6 nNodes 3 localRanks 2 localRank 0 MNNVL 0",
        "comm 0xa0 rank 2 nRanks 6 cudaDev 0 busId 3b000 - Abort START",
    ],
)
def test_ranks_and_sizes(text):
    (communicator,) = report_of([info(text)])["communicators"]
    assert (communicator["size"], communicator["hosts"]) == (6, {"ash": [2]})
    assert communicator["ranks_aborted"] == ([2] if "Abort" in text else [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("64 Bytes -> Algo 0 proto 1 time 9.5", (None, "TREE", "LL128")),
        ("AllGather: 64 Bytes -> Algo 6 proto 2 time 9.5", ("AllGather", "PAT", "SIMPLE")),
        ("Reduce: 64 Bytes -> Algo 42 proto 0 time 9.5", ("Reduce", "42", "LL")),
        (
            "AllReduce: 64 Bytes -> Algo NVLS_TREE proto SIMPLE channel{Lo..Hi}={0..7}",
            ("AllReduce", "NVLS_TREE", "SIMPLE"),
        ),
        (
            "AllGather [Symmetric]: 64 Bytes -> Kernel AllGather_LL nchannels 1 nthreads 512",
            ("AllGather", "Symmetric AllGather_LL", None),
        ),
        ("AlltoAll [Copy Engine]: 64 Bytes -> cudaMemcpy", ("AlltoAll", "Copy Engine", None)),
    ],
)
def test_choices(text, expected):
    (row,) = report_of([info(text), info(text.replace("64 ", "8 "))])["algorithms"]
    assert tuple(row.values()) == (*expected, 2, 8, 64)


def test_calls_give_their_counts_and_the_size():
    call = (
        "Send: opCount 1f sendbuff (nil) recvbuff 0x7f00 count {} datatype 7 op 0 root 1 "
        "comm 0x5a0 [nranks=12] stream 0x6b0"
    )
    report = report_of([info(call.format(2**33)), info(call.format(5))])
    assert report["calls"] == [{"name": "Send", "lines": 2, "min_count": 5, "max_count": 2**33}]
    assert report["ranks"] == {"count": 12, "exact": True}


@pytest.mark.parametrize(
    "heading",
    [
        ["Latency/AlgBw |    Tree/    LL |    Tree/ LL128 |    Tree/Simple |    Ring/    LL |"],
        [
            "  Algorithm   |      Tree      |      Ring      |",
            "  Protocol    | LL | LL128 | Simple | LL |",
        ],
    ],
)
def test_the_tuning_table_keeps_what_is_usable(heading):
    row = "    AllReduce |     9.5/   2.0 |    20.0/   0.0 |    30.0/  11.5 |     7.0/   1.5 |"
    (communicator,) = report_of([*map(info, heading), info(row)])["communicators"]
    assert [tuple(cell.values()) for cell in communicator["model"]] == [
        ("AllReduce", "Tree/LL", 9.5, 2.0),
        ("AllReduce", "Tree/Simple", 30.0, 11.5),
        ("AllReduce", "Ring/LL", 7.0, 1.5),
    ]


def test_channel_counts_and_the_ring_search():
    search = "crossNic 0, nChannels 3, bw 20.000000/12.500000, type NVL/PXB, sameChannels 1"
    counts = "6 coll channels, 0 nvls channels, 8 p2p channels, 2 p2p channels per peer"
    lines = [f"Pattern 4, {search}", f"Pattern 1, {search.replace('3', '5')}", counts]
    (communicator,) = report_of([*map(info, lines)])["communicators"]
    assert communicator["channels"] == ["6 coll, 0 nvls, 8 p2p"]
    assert communicator["ring_search"] == [
        "3 x 20 GB/s over NVL within a node, 12.5 GB/s over PXB to the network"
    ]


@pytest.mark.parametrize(
    ("text", "section", "key", "value"),
    [
        ("NCCL version 2.29.2a3+cuda13.1", "versions", "nccl", "2.29.2a3"),
        ("cudaDriverVersion 12040", "versions", "cuda_driver", "12.4"),
        ("Using network AWS Libfabric", "network", "networks", "AWS Libfabric"),
        ("Bootstrap : Using [0]ens5:10.1.2.3<0>", "network", "bootstrap_interfaces", "ens5"),
        ("Bootstrap: Using ib0:fe80::1%ib0<0>", "network", "bootstrap_interfaces", "ib0"),
        (
            "NET/Socket : Using [0]a:1.2.3.4<0> [1]b.7:1.2.3.5<0>",
            "network",
            "socket_interfaces",
            "a b.7",
        ),
        (
            "NET/IB : Using [0]hca:1:0/IB [RO]; OOB a:1.2.3.4<0>",
            "network",
            "ib_devices",
            "hca:1:0/IB",
        ),
        (
            "NET/IB : GPU Direct RDMA Enabled for HCA 0 'a'",
            "network",
            "gpu_direct_checks",
            "enabled",
        ),
        ("NVLS multicast support is not available on dev 1", "network", "nvls", "not available"),
        ("NCCL_MIN_CTAS set by environment to 4.", "settings", "NCCL_MIN_CTAS", "4"),
        ("NCCL_ALGO set by environment to ^Tree,PAT", "settings", "NCCL_ALGO", "^Tree,PAT"),
    ],
)
def test_details(text, section, key, value):
    assert report_of([info(text)])[section][key] == [value]


@pytest.mark.parametrize(
    "step", ["net/a.cc:12 -> {}", "net/a.cc:12 -> {} [Async thread]", "@net/a.cc:12 (open) -> {}"]
)
def test_error_traces_leave_out_in_progress(step):
    report = report_of([info(step.format(7)), info(step.format(6))])
    assert report["error_traces"] == [
        {"code": 6, "name": "ncclRemoteError", "lines": 1, "first_place": "net/a.cc:12"}
    ]


@pytest.mark.parametrize(
    ("line", "level"),
    [
        (warn("so it goes"), "WARN"),
        ("[2031-02-03 04:05:06] ash:7:8 [1] a/b.cc:9 (connect) NCCL WARN so it goes", "WARN"),
        ("ash:7:8 [-1] int open(const char*, plugin**):9 NCCL WARN so it goes", "WARN"),
        ("ash:7:8 [1] a/b.cc:9 NCCL ATTN so it goes", "ATTN"),
        (info("HINT: so it goes"), "HINT"),
    ],
)
def test_warnings(line, level):
    (warning,) = report_of([line])["warnings"]
    assert (warning["level"], warning["hosts"]) == (level, ["ash"])
    assert warning["message"].removeprefix("HINT: ") == "so it goes"
