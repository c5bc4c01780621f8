"""The reports of ncclras and torchfrtrace, and XLA's waits, written after their format strings."""

import json

import pytest
from log.support import cause_of, findings_of, report_of, text_of, timeout, warn


def ras(*problems, errors="OK"):
    return [
        "NCCL version 2.27.3 compiled with CUDA 12.4",
        "CUDA runtime version 12040, driver version 12080",
        "",
        "Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors",
        "    #  in group  per comm  per node  per comm  in group",
        f"    0         1         2         4         8         8   RUNNING  {errors}",
        "",
        *(line for problem in problems for line in (*problem, "")),
    ]


def rank(number, says=""):
    return f"  Rank {number} {says}-- GPU 0 managed by process 70 on node 10.0.0.{number // 4}"


def counts(*rows):
    heading = "  Communicator ranks have different AllReduce operation counts"
    return ["#0-0 (00000000000000ab) MISMATCH", heading, *rows]


def one_behind(number=90):
    most = f"  7 ranks have launched up to operation {number + 10}"
    return counts(most, rank(5, f"has launched up to operation {number} "))


DEAD = [
    "DEAD",
    "  1 job process is considered dead (unreachable via the RAS network)",
    "  Process 70 on node 10.0.0.1 managing GPU 2",
]
SILENT = ["#0-0 (00000000000000ab) INCOMPLETE", "  Missing communicator data from 1 rank", rank(6)]
FAILED = [
    "#0-0 (00000000000000ab) ERROR",
    "  Asynchronous errors on 2 ranks",
    "  2 ranks reported System error",
    *map(rank, (1, 2)),
]
STATUS = [
    "#0-0 (00000000000000ab) MISMATCH",
    "  Communicator ranks have different status",
    "  7 ranks have status RUNNING",
    rank(3, "has status ABORT "),
]
AHEAD = counts(
    "  6 ranks have not launched any operations",
    "  2 ranks have launched up to operation 1",
    *map(rank, (0, 1)),
)


@pytest.mark.parametrize("prefix", ["", "2031-02-03T04:05:06Z 3: "])
@pytest.mark.parametrize(
    ("problems", "title", "ranks", "evidence"),
    [
        ([one_behind()], "rank 5 behind 7 ranks in AllReduce", [5], "rank 5 (on 10.0.0.1): laun"),
        ([AHEAD], "6 ranks behind ranks 0, 1", [], "6 ranks: not launched any"),
        ([DEAD], "no answer from some", [], "Process 70 on node 10.0.0.1"),
        ([DEAD, SILENT, one_behind()], "no answer from rank 6", [6], "rank 6 (on 10.0.0.1)"),
        ([[*SILENT[:2], "  The missing ranks: 2,6"]], "from ranks 2, 6", [2, 6], "no answer"),
        ([FAILED, one_behind()], "failed on ranks 1, 2", [1, 2], "reported System error"),
        ([STATUS], "different states", [], "rank 3 (on 10.0.0.0): status ABORT"),
    ],
)
def test_ras_says_who_holds_the_job_up(prefix, problems, title, ranks, evidence):
    cause = cause_of([prefix + line for line in ras(*problems)])
    assert title in cause["title"]
    assert (cause["outcome"], cause["ranks"]) == ("stuck", ranks)
    assert evidence in "\n".join(cause["evidence"])


def test_a_healthy_report_gives_the_jobs_size_and_no_finding():
    report = report_of(ras())
    assert report["summary"] == "8 ranks on 2 nodes, NCCL 2.27.3"
    assert (report["findings"], report["versions"]["cuda_driver"]) == ([], ["12.8"])


def test_small_communicators_do_not_give_the_jobs_size():
    log = ["(total)    (total)      (total)", "      4         32           32", *ras()]
    assert report_of(log)["summary"].startswith("At least 32 ranks on at least 2 nodes")


@pytest.mark.parametrize("later", [ras(), ras(one_behind(500))])
def test_a_later_report_can_show_that_the_job_was_moving(later):
    report = report_of([*ras(one_behind()), *later])
    assert report["cause"] is None
    assert report["findings"][0]["advice"].startswith("A later report differs")


def test_two_equal_reports_confirm_a_hang():
    text = text_of(ras(one_behind()) * 2)
    assert text.startswith("Likely cause of the hang: RAS shows rank 5")
    assert "the report before says the same" in text


def ras_json(behind=(), failed=(), missing=(), size=4):
    def entry(number, **rest):
        return {"rank": number, "host": "10.0.0.1", "pid": 70, "cuda_dev": 0, **rest}

    ranks = [
        entry(
            n,
            status={"init_state": 0, "async_error": 2 * (n in failed), "abort_flag": False},
            collective_counts={"Broadcast": 3, "AllReduce": 9 - (n in behind)},
        )
        for n in range(size)
        if n not in missing
    ]
    gone = [entry(n, status={"unresponsive": True, "considered_dead": False}) for n in missing]
    return {
        "nccl_version": "2.28.9",
        "communicators_count": 1,
        "communicators": [{"hash": "0xab", "size": size, "ranks": ranks, "missing_ranks": gone}],
        "ras": {"collection_time_sec": 0.1, "timeouts_count": 0},
    }


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize(
    ("options", "blamed"),
    [
        ({}, {}),
        ({"behind": [2]}, {"ras-mismatch": [2]}),
        ({"behind": [900], "size": 1000}, {"ras-mismatch": [900]}),
        ({"failed": [1]}, {"ras-error": [1]}),
        ({"missing": [0, 3]}, {"ras-missing": [0, 3]}),
    ],
)
def test_the_ranks_of_ras_json_are_compared(indent, options, blamed):
    report = report_of(json.dumps(ras_json(**options), indent=indent))
    assert {each["id"]: each["ranks"] for each in report["findings"]} == blamed
    assert report["summary"] == f"{options.get('size', 4)} ranks, NCCL 2.28.9"


def recorded(heading, *rows):
    return [
        heading,
        "group info: 0:default_pg",
        "collective: nccl:broadcast",
        *rows,
        "world size: 6",
        "collective stack trace: ",
        " broadcast at /lib/torch/distributed/distributed_c10d.py:20",
        "save at /job/train.py:31",
        "main at /job/train.py:90",
    ]


ABSENT = recorded("Not all ranks joining collective, sequence number: 8", "missing ranks: {2}")


@pytest.mark.parametrize(
    "log",
    [
        ABSENT,
        recorded("Not all ranks joining collective 8 at entry 7", "missing ranks: {2}"),
        ["Not all ranks joining collective for group 0:pg collective nccl:a Missing ranks are {2}"],
        [*ABSENT, *recorded("Not all ranks joining collective 9", "missing ranks: {0, 1}")],
        [timeout(0), "\t     [2] finished collective #7, but didn't join collective #8"],
        ["RuntimeError: [Rank 0]: Ranks 2 failed to pass monitoredBarrier in 1000 ms"],
    ],
)
def test_pytorch_names_the_rank_that_never_came(log):
    cause = report_of(log)["cause"]
    assert (cause["title"][:24], cause["rank"]) == ("Rank 2 never made a call", 2)


def test_the_flight_recorder_gives_the_users_own_line():
    assert cause_of(ABSENT)["evidence"][-1] == "called from save at /job/train.py:31"
    assert report_of(ABSENT)["summary"].startswith("At least 6 ranks")


def test_the_flight_recorder_shows_what_differs():
    row = "error msg: Culprit rank 1; Error type: COLLECTIVE_DTYPE_MISMATCH"
    cause = cause_of(recorded("Collective sequence number: 8 has errors", row))
    assert (cause["id"], row in cause["evidence"]) == ("mismatch", True)


def test_missing_dumps_are_named():
    line = "We cannot decide what's wrong with this collective entry because we missed FR dumps "
    assert cause_of([line + "from ranks ({4, 5}) so we don't"])["ranks"] == [4, 5]


@pytest.mark.parametrize(
    ("line", "leads"),
    [
        (timeout(0), "call-missing"),
        ("*** JOB 1 ON ash CANCELLED AT 2031 DUE TO TIME LIMIT ***", "call-missing"),
        (warn("Cuda failure 2 'out of memory'"), "out-of-memory"),
    ],
)
def test_a_report_tells_more_than_a_timeout_and_less_than_an_error(line, leads):
    assert cause_of([line, *ABSENT])["id"] == cause_of([*ABSENT, line])["id"] == leads


def waiting(name):
    text = f"This thread has been waiting for {name} for 10 seconds and may be stuck."
    return f"E0203 04:05:06.1 7 rendezvous.cc:9] [id=0] {text}"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (waiting("`initialize clique for rank 1; clique=devices=[0,1,2,3]; run_id=5`"), "making"),
        (
            waiting("`acquire clique for rank 1; clique=devices=[0,1,2,3]; run_id=5`"),
            "same process",
        ),
        (
            "F a.cc:9] Termination timeout for `all reduce rank=3` of 40 seconds exceeded.",
            "same",
        ),
    ],
)
def test_xla_says_what_it_waits_for(line, words):
    report = report_of([line])
    assert words in report["cause"]["title"]
    assert report["ranks"]["count"] == 4


def test_xla_is_not_stuck_once_every_wait_has_ended():
    ended = "E rendezvous.cc:9] Thread is unstuck! Warning above was a false-positive."
    log = [waiting("`a`"), waiting("`a`"), ended]
    assert findings_of(log)["xla-stuck"]["outcome"] == "stuck"
    assert cause_of([*log, ended]) is None
