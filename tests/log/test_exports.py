"""A message keeps its cause when the log was exported, wrapped by a terminal, or is in a folder."""

import csv
import io
import json
import os
import pickle
import textwrap

import pytest
from log.support import cause_of, four_ranks, info, nccl_error, report_of, run, timeout, warn

from pynccl._cli.log.reader import MAX_LINE

CAUSE = "Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 3b000"
FILLER = ['step 1, "loss" 0.5' + " ." * 400] * (MAX_LINE // 400)


def events(lines):
    return [
        {"time": f"2031-02-03 04:05:{n % 60:02}", "body": {"text": line}, "stream": "std err"}
        for n, line in enumerate(lines)
    ]


def json_lines(items):
    return "".join(f"{json.dumps(item)}\n" for item in items)


def table(rows, header=("timestamp", "message", "logStream"), **options):
    text = io.StringIO()
    rows = [(1900000000000 + n, row, "a/b") for n, row in enumerate(rows)]
    csv.writer(text, **options).writerows([header, *rows] if header else rows)
    return text.getvalue()


EXPORTS = {
    "json lines": lambda lines: json_lines(events(lines)),
    "indented": lambda lines: json.dumps({"a": {"b": events(lines)}}, indent=2),
    "newest first": lambda lines: json.dumps(events(lines)[::-1], indent=2),
    "one long line": lambda lines: json.dumps(events(FILLER + lines + FILLER)),
    "one long string": lambda lines: json.dumps({"out": "\n".join(FILLER + lines + FILLER)}),
    "pairs": lambda lines: json.dumps({"values": [["19", line] for line in lines]}),
    "json in json": lambda lines: json_lines(events(json.dumps({"log": x}) for x in lines)),
    "prefixed json": lambda lines: "".join(f"pod-1 {json.dumps({'log': x})}\n" for x in lines),
    "csv": table,
    "no header": lambda lines: table(lines, header=None),
    "semicolons": lambda lines: "Export\n\n" + table(lines, delimiter=";", quoting=csv.QUOTE_ALL),
    "tabs": lambda lines: table(lines, delimiter="\t"),
    "one cell": lambda lines: table(["\n".join(FILLER + lines)]),
    "json in csv": lambda lines: table(json.dumps({"log": x}) for x in lines),
}


@pytest.mark.parametrize("prefix", ["", "[rank1]: ", "(worker) 04:05:0{} "])
@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_keeps_the_cause_of_a_message_that_spans_lines(export, prefix):
    lines = nccl_error(CAUSE, prefix)
    assert report_of(EXPORTS[export](lines))["cause"]["message"] == CAUSE


@pytest.mark.parametrize("export", ["indented", "json in json", "csv", "semicolons"])
def test_an_export_keeps_what_nccl_chose(export):
    report, clean = report_of(EXPORTS[export](four_ranks())), report_of(four_ranks())
    for key in ("summary", "communicators", "transports", "settings", "messages"):
        assert report[key] == clean[key]


def test_a_table_that_the_job_printed_does_not_make_its_log_csv():
    log = ["time,text", timeout(0), info("NCCL_IB_HCA set by environment to mlx5_0,mlx5_1")]
    report = report_of(log)
    assert report["timeouts"][0]["calls"][0]["elements"] == 64
    assert report["settings"] == {"NCCL_IB_HCA": ["mlx5_0,mlx5_1"]}


def wrapped(lines, width, end=str):
    return [end(line[at : at + width]) for line in lines for at in range(0, len(line), width)]


@pytest.mark.parametrize("end", [str, str.rstrip])
@pytest.mark.parametrize("width", [72, 80, 97, 120, 151])
def test_lines_that_a_terminal_wrapped_are_joined(width, end):
    log = [*four_ranks(), timeout(0), "step 9", timeout(1, "BROADCAST"), timeout(2)]
    report, clean = report_of(wrapped(log, width, end)), report_of(log)
    for key in ("summary", "communicators", "transports", "timeouts"):
        assert report[key] == clean[key]


@pytest.mark.parametrize("width", [70, 80, 100])
def test_lines_that_were_wrapped_between_words_are_joined(width):
    log = [timeout(0), timeout(1, "BROADCAST"), timeout(2)]
    pieces = [piece for line in log for piece in textwrap.wrap(line, width)]
    assert report_of(pieces)["timeouts"] == report_of(log)["timeouts"]


def test_a_longer_line_does_not_hide_the_width():
    log = [timeout(0), timeout(1, "BROADCAST"), timeout(2)]
    pasted = ["$ NCCL_DEBUG=WARN train" + " --flag" * 20, "started", *wrapped(log, 120)]
    assert report_of(pasted)["timeouts"] == report_of(log)["timeouts"]


def test_one_wrapped_warning_is_enough():
    line = warn("Cuda failure 'an illegal memory access was encountered'")
    assert cause_of(wrapped([line], line.index("gal")))["id"] == "kernel-fault"


@pytest.mark.parametrize(
    ("text", "rest"),
    [
        ("Error: network Fast not found.", "nd."),
        ("Cuda failure 700 'an illegal memory access was encountered'", "failure"),
    ],
)
def test_a_warning_keeps_its_cause_wherever_it_is_cut(text, rest):
    line = warn(text)
    pieces = wrapped([line], line.index(rest), str.rstrip)
    assert cause_of(pieces)["id"] == cause_of([line])["id"]


def test_long_lines_of_one_length_are_not_taken_for_wrapped():
    text = "NCCL_SOCKET_IFNAME set by environment to eth0"
    log = [line for pid in range(700, 709) for line in (info(text, pid=pid), "step 1")]
    assert report_of(log)["settings"] == {"NCCL_SOCKET_IFNAME": ["eth0"]}


def test_a_link_that_a_web_page_made_is_undone():
    line = warn(CAUSE).replace("init.cc:321", "[init.cc:321](https://init.cc:321/)")
    assert report_of([line])["cause"]["place"] == "init.cc:321"


def test_a_folder_means_its_files(tmp_path):
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "stderr").write_text(warn(CAUSE))
    (tmp_path / ".hidden").write_text(warn("unseen"))
    (tmp_path / "trace_0").write_bytes(pickle.dumps({"entries": []}, protocol=2))
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    code, out, err = run(tmp_path, tmp_path / "1" / "stderr", "--json")
    assert (code, [each["lines"] for each in json.loads(out)["warnings"]]) == (0, [1])
    assert "torchfrtrace" in err
