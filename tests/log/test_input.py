"""Logs as people have them: wrapped, recoded, packed, cut and mixed with other output."""

import bz2
import functools
import gzip
import html
import io
import json
import lzma
import random
import sys

import pytest
from log.support import four_ranks, info, init, report_of, run, text_of, warn

from pynccl._cli import main
from pynccl._cli.log.reader import MAX_LINE

LOG = "".join(f"{line}\n" for line in four_ranks())
clean = functools.cache(lambda: report_of(LOG))


@pytest.mark.parametrize(
    "wrap",
    [
        "[1,12]<stdout>:{}".format,
        "[prterun-ash-31@1,0]<stdout>: {}".format,
        " 3: {}".format,
        "[default0]:{}".format,
        "(Worker pid=41, ip=10.0.0.7) {}".format,
        "2: \x1b[36m(Worker pid=41)\x1b[0m [1,0]<stdout>:[rank3]:{}".format,
        "2031-02-03T04:05:06.789Z stdout F {}".format,
        "04:05:06 [3] {}".format,
        "\x1b]0;title\x07\x1b[1;31m{}\x1b[0m\x1b[K".format,
        "epoch 1:  5%|#  |\repoch 1:  9%|## | 3.1it/s]{}".format,
        "loading...{}  \t".format,
        '    "{}\\n",'.format,
        lambda line: line.replace(" ", "\N{NO-BREAK SPACE}"),
        lambda line: line.replace("INFO", "\x1b[32mINFO\x1b[m"),
        lambda line: json.dumps({"log": f"{line}\n", "stream": "stdout"}).replace(">", "\\u003e"),
        html.escape,
    ],
)
def test_wrapping_changes_nothing(wrap):
    assert report_of([*map(wrap, four_ranks())]) == clean()


@pytest.mark.parametrize(
    "encode",
    [
        *(
            functools.partial(str.encode, encoding=encoding)
            for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
        ),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r\r\n").encode(),
        lambda text: text.rstrip().encode(),
        lambda text: b"\xff\x00\xc3 " + text.encode(),
        lambda text: gzip.compress(text.encode("utf-16")),
        lambda text: bz2.compress(text.encode()),
        lambda text: lzma.compress(text.encode(), preset=0),
    ],
)
def test_encoding_changes_nothing(encode):
    assert report_of(encode(LOG)) == clean()


def test_a_file_for_each_process_reads_like_one_file(tmp_path):
    for line in four_ranks():
        with (tmp_path / line.split(":")[1]).open("a") as file:
            print(line, file=file)
    report = json.loads(run(*sorted(tmp_path.iterdir(), reverse=True), "--json")[1])
    for key in ("summary", "transports", "settings"):
        assert report[key] == clean()[key]
    assert report["communicators"] == clean()["communicators"]


def test_standard_input_is_read_and_any_output_encoding_will_do(monkeypatch):
    packed = io.BufferedReader(io.BytesIO(gzip.compress((LOG + warn("défaut")).encode())))
    out = io.BytesIO()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(packed))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out, "ascii"))
    assert main(["log"]) == 0
    assert out.getvalue().startswith(b"4 ranks on 2 nodes, NCCL 2.27.5\n")
    assert b"d\\xe9faut\n      at standard input:43" in out.getvalue()


def test_a_line_is_whole_wherever_a_read_ends():
    line = warn("naïve").encode() + b"\r\n"
    for offset in range(len(line) - 8, len(line) + 1):
        (warning,) = report_of(b"\n" * (MAX_LINE - offset) + line)["warnings"]
        assert (warning["message"], warning["line"]) == ("naïve", MAX_LINE - offset + 1)


@pytest.mark.parametrize("excess", [0, 1, 3 * MAX_LINE])
def test_a_long_line_is_skipped_with_a_warning(tmp_path, excess):
    path = tmp_path / "long.log"
    path.write_text(f"\n{warn('long').rjust(MAX_LINE + excess)}\n{warn('short')}\n")
    _, out, err = run(path, "--json")
    seen = [(warning["message"], warning["line"]) for warning in json.loads(out)["warnings"]]
    assert seen == ([("short", 3)] if excess else [("long", 2), ("short", 3)])
    assert ("1 line longer than 65536 characters, first at line 2" in err) == bool(excess)


def test_an_endless_progress_bar_is_not_a_long_line():
    assert report_of("step 1 of many\r" * MAX_LINE + LOG) == clean()


def test_a_broken_archive_is_read_as_far_as_it_goes(tmp_path):
    (tmp_path / "cut.gz").write_bytes(gzip.compress(LOG.encode())[:-20])
    code, out, err = run(tmp_path / "cut.gz")
    assert (code, out.splitlines()[0]) == (0, clean()["summary"])
    assert "where its gzip data breaks" in err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "NCCL_DEBUG=INFO"),
        (b"grep for NCCL WARN and NCCL INFO lines\nerror in NCCL version 2.7.8\n", "no NCCL lines"),
        (random.Random(0).randbytes(5000), "no NCCL lines"),
        (b"\x28\xb5\x2f\xfd....", "zstd -dc FILE | pynccl log"),
        ("missing", "No such file"),
        ("folder", "no NCCL lines"),
    ],
    ids=["empty", "prose", "binary", "zstd", "missing", "folder"],
)
def test_useless_input_fails_with_a_remedy(tmp_path, content, words):
    path = tmp_path if content == "folder" else tmp_path / "input"
    if isinstance(content, bytes):
        path.write_bytes(content)
    code, out, err = run(path)
    assert (code, out) == (1, "")
    assert words in err
    assert str(path) in err


def test_one_empty_file_among_others_is_only_a_warning(tmp_path):
    (tmp_path / "out").write_text(LOG)
    (tmp_path / "err").write_text("")
    code, out, err = run(tmp_path / "out", tmp_path / "err")
    assert (code, out.splitlines()[0]) == (0, clean()["summary"])
    assert f"no NCCL lines in {tmp_path / 'err'}" in err


@pytest.mark.parametrize("flags", [[], ["--all"], ["--json"]])
def test_control_characters_never_reach_the_terminal(tmp_path, flags):
    nasty = "\x1bc\x07\x08\x7f\x9b2J\u202e\x1bP"
    lines = [
        warn(f"a{nasty}b"),
        info(f"NCCL_ALGO set by environment to {nasty}"),
        info(f"Channel 00/0 : 0[0] -> 1[0] [send] via NET/{nasty}/0"),
        init("START", 0, 2, f"commId {nasty} "),
        "x" * (MAX_LINE + 1),
    ]
    (tmp_path / f"a\n{nasty}").write_text("\n".join(lines))
    (tmp_path / f"b{nasty}").write_text("")
    code, out, err = run(*tmp_path.iterdir(), *flags)
    assert code == 0
    assert "a\\u001bc" in out if "--json" in flags else "a\\x1bc\\x07" in out
    assert (out + err + run(tmp_path / f"c{nasty}")[2]).replace("\n", "").isprintable()


def test_a_message_that_runs_into_the_next_is_not_trusted():
    first = info("Channel 00/0 : 0[0] -> 1[0] [send] via NET/IB/0 ")
    report = report_of([first + warn("second", "elm")])
    assert report["transports"] == []
    assert [(each["message"], each["hosts"]) for each in report["warnings"]] == [
        ("second", ["elm"])
    ]
    assert "1 message ran into the next" in report["notes"][0]


@pytest.mark.parametrize("damage", [lambda line: "done" + line, lambda line: line[1:]])
def test_a_damaged_host_name_is_not_another_node(damage):
    first, *rest = four_ranks()
    assert report_of([damage(first), *rest]) == clean()


def test_hosts_whose_names_end_alike_stay_apart():
    report = report_of([info("a", "gpu1"), info("a", "bigpu1")])
    assert report["hosts_seen"] == ["bigpu1", "gpu1"]


def test_a_time_of_day_is_not_a_host():
    report = report_of(["2031-02-03T04:05:06 [0] NCCL INFO Using network IB"])
    assert (report["hosts_seen"], report["network"]["networks"]) == ([], ["IB"])


def test_lines_that_ray_folded_are_read_and_noted():
    line = info("NCCL_ALGO set by environment to Ring") + "\x1b[32m [repeated 7x across cluster]"
    report = report_of([line])
    assert report["settings"] == {"NCCL_ALGO": ["Ring"]}
    assert "RAY_DEDUP_LOGS=0" in report["notes"][0]


@pytest.mark.parametrize(
    "text",
    [
        "comm 0x5a0 rank 3 nranks 128 cudaDev",
        "comm 0x5a0 rank 3 nRanks 128 nNodes 16 l",
        "AllReduce: 64 Bytes -> Algo NVLS_TREE proto LL128 c",
        "Channel 00/0 : 0[0] -> 12[0] via P2P/CUMEM",
        "NCCL version 2.27.5+",
    ],
)
def test_a_line_cut_short_of_its_meaning_says_nothing(text):
    report = report_of([info(text[:length]) + " " for length in range(1, len(text) - 1)])
    assert report["summary"].startswith("An unknown number of ranks")
    assert report["communicators"] == report["algorithms"] == report["transports"] == []
    assert report["versions"]["nccl"] == []


@pytest.mark.parametrize("seed", range(20))
def test_mangled_logs_still_give_a_report(seed):
    rng = random.Random(seed)
    data = bytearray(LOG.encode())
    for _ in range(60):
        at = rng.randrange(len(data))
        junk = rng.choice([b"", b"\n", b"-1", b"0", b"9" * 5000, "²".encode(), rng.randbytes(2)])
        data[at : at + rng.choice([0, 1, 30])] = junk
    assert "\nWarnings\n" in text_of(bytes(data), "--all")


@pytest.mark.parametrize("end", ["", "\n"])
@pytest.mark.parametrize("filler", [0, 3 * MAX_LINE])
def test_lines_that_end_in_a_carriage_return_alone_are_counted(end, filler):
    log = "\n" * filler + LOG
    assert report_of(log.replace("\n", "\r") + end) == report_of(log)
    assert report_of(log)["warnings"][0]["line"] == filler + 42


@pytest.mark.parametrize(
    "wrap",
    [
        "2031-02-03T04:05:06.789-07:00{}".format,
        "2031-02-03T04:05:06.789012Z{}".format,
        "2031-02-03 04:05:06,789{}".format,
        "04:05:06{}".format,
        "[0m{}".format,
        "#033[1;32m{}".format,
        "\\u001b[A{}".format,
        " 9%|# | 3.1it/s{}".format,
        "loss=0.125{}".format,
        " | 2031-02-03T04:05:06.789+01:00{0} | {0}".format,
    ],
)
def test_a_prefix_that_is_glued_to_the_header_is_no_part_of_the_host(wrap):
    assert report_of([*map(wrap, four_ranks())]) == clean()


@pytest.mark.parametrize("host", ["10-1-2-3", "7f3a9c", "10.1.2.3", "n1.example", "Zed", "0m1"])
def test_a_host_that_looks_like_a_prefix_is_kept(host):
    assert report_of([info("a", host), f"04:05:06 {info('a', host)}"])["hosts_seen"] == [host]


def headless(line):
    return line[line.index("NCCL ") :]


def shapes(report):
    keys = ("size", "nodes", "id", "several", "ranks_seen", "ranks_unfinished", "rings", "trees")
    return [[each[key] for key in keys] for each in report["communicators"]]


@pytest.mark.parametrize("damage", [headless, "done{}".format])
def test_no_damaged_header_invents_a_host_or_a_communicator(damage):
    for at in range(len(four_ranks())):
        lines = four_ranks()
        lines[at] = damage(lines[at])
        report = report_of(lines)
        assert (report["hosts_seen"], shapes(report)) == (["ash", "elm"], shapes(clean())), at


def test_a_log_with_no_headers_has_one_communicator():
    report = report_of([*map(headless, four_ranks())])
    assert (report["hosts_seen"], shapes(report)) == ([], shapes(clean()))


def test_a_ring_with_no_header_is_not_given_to_one_of_several_communicators():
    lines = [init("COMPLETE", 0, 2, f"commId {n} ", f"0x{n}") for n in (1, 2)]
    report = report_of([*lines, "NCCL INFO Channel 00/01 : 0 1"])
    assert [each["size"] for each in report["communicators"] if each["rings"]] == [None]
