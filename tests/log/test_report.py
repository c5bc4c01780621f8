"""What is concluded from many lines, and what is not."""

import pytest
from log.support import findings_of, four_ranks, info, init, report_of, text_of, warn

EXPECTED = """\
4 ranks on 2 nodes, NCCL 2.27.5
  Seen: 42 NCCL lines from 4 processes on ash, elm
  NCCL built for CUDA 12.4
  1 finding, at the end

Communicator 1: 4 ranks on 2 nodes, id 0xfeed
  Seen: ranks 0, 1 on ash, ranks 2, 3 on elm
  Rings
    channel 0: 0 1 2 3
    channel 1: 0 3 2 1
  Trees (parent->children)
    channel 0: root 0; 0->1,2; 2->3
    channel 1: root 2; 2->0,3; 0->1

Transports
  Network chosen: IB
  NET/IB (InfiniBand or RoCE): 2 connection lines, device 1, GPUDirect RDMA on all
    1->2, 3->0
  P2P/CUMEM (GPU to GPU, over NVLink or PCIe): 2 connection lines
    0->1, 2->3

Algorithms
  AllReduce: TREE/LL for 4 KiB (1 line)

Set in the environment
  NCCL_IB_HCA=mlx5

Warnings
  NET/IB : mlx5_1:1 Got async event : port error
      at job.log:42, on elm

Findings
  The RDMA adapter reported an event
    - 1 line, first at job.log:42
    A port may have gone down or been reset. Check ibstat and dmesg there.
"""


def test_the_whole_text():
    assert text_of(four_ranks()) == EXPECTED


def layout(rank, size, nodes, nvlink=0, **thread):
    text = f"rank {rank} nRanks {size} nNodes {nodes} localRanks 1 localRank 0 MNNVL {nvlink}"
    return info(f"comm 0x5a0 {text}", **thread)


@pytest.mark.parametrize(
    ("lines", "summary"),
    [
        ([layout(0, 16, 2)], "16 ranks on 2 nodes"),
        ([layout(0, 72, 1, nvlink=1)], "72 ranks on at least 1 node"),
        ([init("COMPLETE", 0, 1)], "1 rank on 1 node"),
        ([init("COMPLETE", 0, 2), init("COMPLETE", 1, 2, host="elm")], "2 ranks on 2 nodes"),
        (
            [init("COMPLETE", 0, 3), init("COMPLETE", 1, 3, host="elm")],
            "3 ranks on at least 2 nodes",
        ),
        ([info("Trees [0] 9/-1/-1->4->3")], "At least 10 ranks on at least 1 node"),
        (
            [layout(0, 2, 1), info("Ring 00 : 4 -> 5 -> 0", tid=9)],
            "At least 6 ranks on at least 1 node",
        ),
        ([layout(0, 2, 1), info("a", "elm")], "At least 2 ranks on at least 2 nodes"),
        ([layout(0, 1, 1), layout(0, 1, 1, pid=9)], "At least 1 rank on at least 1 node"),
        (["[0] NCCL INFO a"], "An unknown number of ranks"),
    ],
)
def test_the_summary_is_exact_only_where_the_log_is(lines, summary):
    assert report_of(lines)["summary"] == f"{summary}, NCCL version not shown"


def test_a_banner_alone_says_how_to_get_more():
    report = report_of(["0: NCCL version 2.4.8+cuda10.1"])
    assert report["summary"] == "An unknown number of ranks, NCCL 2.4.8"
    assert "NCCL_DEBUG=INFO" in report["notes"][0]


def rings(report):
    return [
        (each["size"], [ring["pieces"] for ring in each["rings"]])
        for each in report["communicators"]
    ]


@pytest.mark.parametrize("with_start", [True, False])
def test_lines_belong_to_what_their_own_thread_sets_up(with_start):
    one, other = {"tid": 1, "pointer": "0x10"}, {"tid": 2, "pointer": "0x20"}
    starts = [
        init("START", 0, 3, "commId 0xa ", **one),
        init("START", 0, 2, "commId 0xb ", **other),
    ]
    lines = [
        *(starts if with_start else []),
        info("Channel 00/01 : 0 1", tid=2),
        info("Channel 00/01 : 0 2 1", tid=1),
        info("Channel 00/01 : 0 3 2 1", tid=3),
        init("COMPLETE", 0, 2, "commId 0xb ", **other),
        init("COMPLETE", 0, 3, "commId 0xa ", **one),
    ]
    assert rings(report_of(lines)) == [
        (3, [[[0, 2, 1]]]),
        (2, [[[0, 1]]]),
        (None, [[[0, 3, 2, 1]]]),
    ]


def test_lines_are_not_given_to_a_communicator_that_the_thread_has_left():
    lines = [init("START", 0, 4, pointer="0x10"), layout(0, 2, 1), info("Channel 00/01 : 0 1")]
    assert rings(report_of(lines)) == [(4, []), (2, [[[0, 1]]])]


def test_children_are_known_by_parent_and_color():
    lines = []
    for rank in range(4):
        thread = {"host": f"n{rank}", "pid": rank + 1}
        split = f"parent 0x{rank}0 splitCount 1 color {rank % 2} key 0 "
        lines += [
            init("COMPLETE", rank, 4, pointer=f"0x{rank}0", **thread),
            init("COMPLETE", rank // 2, 2, split, pointer="0x99", **thread),
        ]
    _, even, odd = report_of(lines)["communicators"]
    assert (even["parent"], even["hosts"]) == (1, {"n0": [0], "n2": [1]})
    assert (odd["parent"], odd["hosts"]) == (1, {"n1": [0], "n3": [1]})
    assert "The same size, rings and trees: communicator 3" in text_of(lines)
    assert "Communicator 3: 2 ranks on 2 nodes, split from communicator 1" in text_of(
        lines, "--all"
    )


@pytest.mark.parametrize("identity", ["", "commId 0xfeed "])
def test_communicators_that_look_alike_are_not_mixed_into_one_picture(identity):
    lines = []
    for pid, order, tree in [(1, "0 1 2", "1/-1/-1->0->-1"), (2, "0 2 1", "-1/-1/-1->0->1")]:
        lines += [
            info(f"Channel 00/01 : {order}", pid=pid),
            info(f"Trees [0] {tree}", pid=pid),
            init("COMPLETE", 0, 3, identity, pid=pid),
        ]
    (communicator,) = report_of(lines)["communicators"]
    assert (communicator["several"], communicator["hosts"]) == (True, {})
    assert communicator["rings"][0]["pieces"] == communicator["trees"][0]["parents"] == []
    assert text_of(lines).count("the lines disagree") == 2


@pytest.mark.parametrize("links", [["1/-1/-1->0->1"], ["-1/-1/-1->0->-1", "-1/-1/-1->1->-1"]])
def test_a_loop_or_a_second_root_is_not_a_tree(links):
    assert "the lines disagree" in text_of([info(f"Trees [0] {link}") for link in links])


@pytest.mark.parametrize(
    ("order", "neighbours", "pieces", "complete"),
    [
        (range(20), [], [[*range(20)]], False),
        (range(20), [22], [[*range(20)], [21, 22, 23]], False),
        (range(20), [20, 22], [[*range(24)]], True),
        ([0, 5, 1], [], [[0, 5]], False),  # the 1 may have been a 12
    ],
)
def test_neighbours_complete_a_ring_that_rank_0_cut_short(order, neighbours, pieces, complete):
    lines = [init("START", 0, 24), info(f"Channel 00/01 : {' '.join(map(str, order))}")]
    for rank in neighbours:
        link = f"Ring 00 : {rank - 1} -> {rank} -> {rank + 1}"
        lines += [init("START", rank, 24, pid=rank), info(link, pid=rank)]
    (ring,) = report_of(lines)["communicators"][0]["rings"]
    assert (ring["pieces"], ring["complete"]) == (pieces, complete)


def test_warnings_are_grouped_whatever_their_addresses_but_not_across_error_codes():
    text = "NET/IB: Got completion from peer 10.0.0.{}<4000> with status={} opcode=0"
    lines = [warn(text.format(n, 12), f"n{n:02}") for n in range(40)] + [warn(text.format(1, 4))]
    many, one = report_of(lines)["warnings"]
    assert (many["lines"], many["line"], many["more_hosts"]) == (40, 1, True)
    assert (one["lines"], one["line"], one["hosts"]) == (1, 41, ["ash"])


@pytest.mark.parametrize(
    ("text", "topic"),
    [
        ("Call to posix_fallocate failed : No space left on device", "shm-full"),
        ("Error: failed to extend /dev/shm/nccl-Ab3 to 4096 bytes", "shm-full"),
        (
            "Error: failed to extend /dev/shm/a to 9 bytes, error: No space left on device",
            "shm-full",
        ),
        ("Error while attaching to shared memory segment /dev/shm/a (size 9)", "shm-failed"),
        ("Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 3b000", "duplicate-gpu"),
        ("Multiple ranks detected using the same GPU on this node.", "duplicate-gpu"),
        ("Multiple Ranks are using the same GPU/Partition.", "duplicate-gpu"),
        ("Cuda failure 'CUDA driver version is insufficient for CUDA runtime'", "driver-too-old"),
        ("Cuda failure 2 'out of memory'", "out-of-memory"),
        ("Cuda failure 'invalid device ordinal'", "cuda-failure"),
        ("Bootstrap : no socket interface found", "no-interface"),
        ("socketStartConnect: Connect to 10.0.0.1<9> failed : No route to host", "connect-failed"),
        ("socketPollConnect: exceeded retries (20000)", "connect-failed"),
        ("socketProgress: Connection closed by remote peer elm<9>", "peer-closed"),
        ("NET/Socket : message truncated : receiving 8 bytes instead of 4", "mismatch"),
        ("Mismatched NCCL version detected : rank 1 version 22703", "version-mismatch"),
        ("Bootstrap Root : rank 1 of 2 ranks has already checked in", "rank-numbers"),
        ("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory", "memory-lock"),
        ("NET/IB : Got completion with error 12, opcode 0, len 0, vendor err 129", "rdma-error"),
        ("NET/IB : hca:1 async fatal event: device error", "rdma-event"),
        ("Failed to bind NVLink SHARP (NVLS) Multicast memory of size 9", "nvls-failed"),
        ("Error : no algorithm/protocol available", "no-algorithm"),
        ("Failed to initialize any NET plugin", "plugin-failed"),
        ("P2P is disabled between NVLINK connected GPUs 0 and 1.", "p2p-disabled"),
        ("Could not find a path for pattern 1, falling back to simple order", "no-path"),
        ("Something never seen before", None),
    ],
)
def test_well_known_warnings_are_explained(text, topic):
    assert list(findings_of([warn(text)])) == ([topic] if topic else [])


SOCKETS = info("Using network Socket")
NO_ADAPTER = info("NET/IB : No device found.")


def net(end, via, **thread):
    return info(f"Channel 00/0 : 0[0] -> 1[0] [{end}] via NET/{via}", **thread)


@pytest.mark.parametrize(
    ("lines", "title", "evidence"),
    [
        ([NO_ADAPTER, SOCKETS], "fell back to", ["no RDMA adapter was found"]),
        ([net("send", "Socket/0")], "chose", []),
        (
            [info("NCCL_IB_DISABLE set by environment to 1."), SOCKETS],
            "chose",
            ["NCCL_IB_DISABLE=1 was set"],
        ),
    ],
)
def test_sockets_are_called_a_fall_back_only_with_evidence(lines, title, evidence):
    finding = findings_of(lines)["sockets"]
    assert finding["title"].startswith(f"NCCL {title} TCP")
    assert finding["evidence"] == evidence


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([NO_ADAPTER, SOCKETS, layout(0, 2, 1)], []),
        ([info("NET/Socket : Using [0]ens5:10.0.0.1<0>")], []),
        ([SOCKETS, info("Using network IB", "elm")], ["sockets", "several-networks"]),
        ([net("send", "IB/0")], ["no-gpu-direct"]),
        ([net("send", "IB/0/GDR")], []),
        ([net("send", "IB/0"), net("receive", "IB/0/GDRDMA", host="elm")], []),
        ([net("send", "IB/0"), net("receive", "IB/0/GDRDMA")], ["network-within-host"]),
        (["NCCL version 2.8.4+cuda11.0", "NCCL version 2.9.6+cuda11.0"], ["several-versions"]),
        ([info("Bootstrap: Using lo:127.0.0.1<0>")], []),
        ([info("Bootstrap: Using lo:127.0.0.1<0>"), info("a", "elm")], ["local-interface"]),
        ([info("Could not find a path for pattern 4, falling back to simple order")], ["no-path"]),
        ([info("Init timings: rank 0 nranks 2 total 31.00 (bootstrap 0.50, topo 30.50)")], []),
        (
            [info("Init timings - f: rank 0 nranks 2 total 31.00 (topo 0.50, bootstrap 30.50)")],
            ["slow-bootstrap"],
        ),
    ],
)
def test_findings_from_several_lines(lines, expected):
    assert list(findings_of(lines)) == expected


def test_a_stuck_init_names_the_ranks_that_never_came():
    lines = [init("START", rank, 10**8, pid=rank) for rank in (0, 1, 2, 4)]
    assert findings_of(lines)["init-unfinished"]["evidence"] == [
        "communicator 1: ranks 0-2, 4 began; no line names ranks 3, 5-99999999"
    ]
