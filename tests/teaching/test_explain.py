"""`pynccl explain` in the terminal, and its page as a file."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from teaching.cases import BUILT_IN, COUNTS_TWICE, DEADLOCKS, MISSES, RAISES, STAR, UNMATCHED

from pynccl._cli import main
from pynccl.algorithms import Link, schedule, simulate


@pytest.fixture
def explain(capsys, tmp_path, monkeypatch):
    """Runs the command in an empty folder. Returns its exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def explain(flags, *more):
        try:
            code = main(["explain", *flags.split(), *more])
        except SystemExit as stop:
            code = stop.code
        return code, *capsys.readouterr()

    return explain


def words(text):
    return " ".join(text.split())


def test_a_step_shows_who_sends_what_and_what_each_rank_then_holds(explain):
    code, out, _ = explain("all_reduce --ranks 3")
    step = """
        Step 1: reduce
          rank c0   c1   c2   sent
             0 012* 0.2  0..  chunk 1 to rank 1
             1 .1.  012* 01.  chunk 2 to rank 2
             2 .12  ..2  012* chunk 0 to rank 0
    """
    assert code == 0 and words(step) in words(out)


@pytest.mark.parametrize(
    ("flags", "steps", "sent", "factor"),
    [
        ("all_reduce --ranks 4", "6", "1.5", "1.5"),
        ("all_reduce --ranks 8 --algorithm tree", "6", "1 to 2", "1.75"),
        ("all_reduce --ranks 8 --algorithm halving_doubling", "6", "1.75", "1.75"),
        ("all_reduce --ranks 8 --algorithm hierarchical --channels 2", "8", "1.75", "1.75"),
        ("all_to_all --ranks 8", "7", "0.875", "0.875"),
        ("all_to_all --ranks 8 --algorithm bruck", "3", "1.5", "0.875"),
        ("all_gather --ranks 5", "4", "0.8", "0.8"),
        ("broadcast --ranks 3 --root 1", "4", "0 to 1", "1"),
    ],
)
def test_costs_are_counted_from_the_schedule(explain, flags, steps, sent, factor):
    out = words(explain(flags)[1])
    assert f"Steps {steps} " in out
    assert f"Bytes per rank {sent} x buffer" in out
    assert f"Bus factor {factor} " in out
    assert "a model, not a measurement" in out


@pytest.mark.parametrize("ranks", [1, 2, 8, 16, 37])
@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_output_stays_readable(explain, collective, algorithm, ranks):
    code, out, err = explain(f"{collective} --algorithm {algorithm} --ranks {ranks}")
    assert (code, err) == (0, "") and out.isascii()
    assert max(map(len, out.splitlines())) <= 100
    assert ranks <= 16 or len(out.splitlines()) < 70


def test_trees_are_drawn(explain):
    out = explain("all_reduce --algorithm tree --ranks 4")[1]
    assert "Tree 0, for chunk 0\n  0\n  `- 2\n     |- 1\n     `- 3\n" in out
    assert "Tree 1, for chunk 1\n  3\n  `- 1\n     |- 0\n     `- 2\n" in out


def test_following_a_rank_shows_all_of_its_steps(explain):
    out = explain("all_reduce --ranks 20 --follow 7")[1]
    assert re.findall(r"^  (\d+) +chunk", out, re.MULTILINE) == [str(step) for step in range(38)]
    assert "1 chunk 5 to rank 8 reduces chunk 4 from rank 6 ranks 5-7" in words(out)


def test_thousands_of_ranks_get_the_model(explain):
    code, out, _ = explain("all_reduce --ranks 4096 --nodes 512 --bandwidth 100")
    assert code == 0 and "the model only" in out
    assert "512 nodes with 8 Hopper GPUs each and a bus of 100 GB/s" in words(out)


def test_nodes_are_named_and_what_crosses_them_is_counted(explain):
    out = words(explain("all_reduce --algorithm hierarchical --ranks 6 --nodes 2")[1])
    assert "Node 0 has ranks 0-2; node 1 has ranks 3-5." in out
    assert re.findall(r"Step (\d): \w+ \(6 chunks between nodes\)", out) == ["2", "3"]
    assert "Bytes between nodes 2 x buffer 12 of the 60 chunks sent cross" in out
    assert "ring 10 3.333 x buffer" in out


def test_all_to_all_shows_where_each_chunk_is(explain):
    out = words(explain("all_to_all --algorithm bruck --ranks 4")[1])
    # Rank 0's chunk for rank 3 has got as far as rank 1.
    assert "Step 0: copy rank >0 >1 >2 >3 sent 0 0@0 1@1* 2@0 3@1* chunks 1, 3 to rank 1" in out
    assert "a group of direct sends and receives" in out
    out = words(explain("all_to_all --algorithm bruck --ranks 9")[1])
    assert "rank chunks >0 >1" in out and " 8 72-80 8 8 " in out


def test_the_fastest_times_are_marked(explain):
    out = words(explain("all_reduce --ranks 4")[1])
    assert "ring 6 6 x buffer 84.1 us 150 us 67.2 ms* tree" in out
    assert "halving_doubling 4 6 x buffer 56.1 us* 122 us* 67.2 ms*" in out
    assert "s*" not in explain("broadcast")[1]  # it has no rival


def test_the_links_of_the_flags_set_the_times(explain):
    out = words(explain("all_reduce --ranks 4 --nodes 2 --inside 1,100 --between 100,1")[1])
    # Each of 6 steps sends a quarter of the buffer between the nodes.
    assert "1 KiB 1 MiB 1 GiB ring 6 3 x buffer 602 us 2.17 ms 1.61 s" in out


def test_a_thousand_ranks_are_timed_without_their_steps(explain, tmp_path):
    (tmp_path / "star.py").write_text(STAR)
    code, out, _ = explain("all_reduce --algorithm star.py --ranks 1024 --nodes 128")
    assert code == 0 and "Steps are shown for up to 256 ranks" in out
    for row in ["star.py 2 2032 x", "ring 2046 255.8 x", "hierarchical 268 254 x"]:
        assert row in words(out)


def test_a_wrong_schedule_of_many_ranks_is_judged_and_not_timed(explain, tmp_path):
    (tmp_path / "mine.py").write_text(STAR.replace("[inward, outward]", "[inward]"))
    code, out, err = explain("all_reduce --algorithm mine.py --ranks 300")
    assert code == 1 and "missed" in err and "Simulated" not in out


@pytest.mark.parametrize(
    ("parameters", "flags", "nodes"),
    [("size, nodes", "--nodes 3", 3), ("size, nodes=2", "--nodes 3", 3), ("size, nodes=2", "", 2)],
)
def test_a_file_may_take_the_nodes(explain, tmp_path, parameters, flags, nodes):
    (tmp_path / "mine.py").write_text(
        f"from pynccl.algorithms import schedule\ndef build({parameters}):\n"
        "    return schedule('all_reduce', 'hierarchical', size, nodes=nodes)"
    )
    out = words(explain(f"all_reduce --algorithm mine.py --ranks 6 {flags}")[1])
    assert f"on 6 ranks in {nodes} nodes" in out
    assert f"Bytes between nodes {2 * (nodes - 1)} x buffer" in out


def data_of(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text())[1])


def plotted(page):
    """The page's times for 1 MiB, by algorithm and number of ranks."""
    times = data_of(page)["times"]
    size = times["sizes"].index("1 MiB")
    return {
        row[0]: {n: each[size] for n, each in zip(times["ranks"], curve, strict=True) if each}
        for row, curve in zip(times["rows"], times["seconds"], strict=True)
    }


@pytest.mark.slow
def test_the_plot_has_what_simulate_gives_up_to_1024_ranks(explain, tmp_path):
    (tmp_path / "star.py").write_text(STAR)
    explain("all_reduce --algorithm star.py --ranks 12 --nodes 3 --between 5,10 --html page.html")
    curves = plotted(tmp_path / "page.html")
    assert list(curves) == ["star.py", "ring", "tree", "halving_doubling", "hierarchical"]
    for curve in curves.values():
        assert list(curve) == [4, 8, 12, 16, 32, 64, 128, 256, 512, 1024]
    star = curves.pop("star.py")
    assert star[1024] == pytest.approx(2 * (5e-6 + 1020 * 2**20 / 10e9), rel=1e-3)
    for name, curve in curves.items():
        for size in (4, 12, 32):
            built = schedule("all_reduce", name, size, nodes=size // 4)
            seconds = simulate(built, 2**20, nodes=size // 4, between=Link(5e-6, 10e9)).seconds
            assert curve[size] == pytest.approx(seconds, rel=1e-3)


def test_a_file_is_plotted_only_where_it_is_right(explain, tmp_path):
    picky = STAR.replace("[inward, outward]", "[inward, outward][: 1 if size == 16 else 2]")
    (tmp_path / "mine.py").write_text(picky.replace(":\n", ":\n    assert 2 < size < 64\n", 1))
    assert explain("all_reduce --algorithm mine.py --html page.html")[0] == 0
    assert list(plotted(tmp_path / "page.html")["mine.py"]) == [4, 8, 32]


def test_a_students_schedule_is_shown_and_judged(explain, tmp_path):
    (tmp_path / "mine.py").write_text(COUNTS_TWICE)
    code, out, err = explain("all_reduce --algorithm mine.py --ranks 2")
    assert code == 1 and "0!?" in out and "counted twice" in err

    (tmp_path / "mine.py").write_text(COUNTS_TWICE.replace("1, 0, 0, reduce=True", "1, 0, 0"))
    code, out, err = explain("all_reduce --algorithm mine.py --ranks 2")
    assert (code, err) == (0, "") and "Bytes per rank 1 x buffer" in words(out)


@pytest.mark.parametrize(
    ("source", "code", "message"),
    [
        ("x = 1", 2, "must define build(size)"),
        ("def build(size): pass", 1, "None is not a Schedule"),
        (COUNTS_TWICE.replace('"all_reduce"', '"reduce"'), 2, "returned reduce on 2 ranks"),
        (COUNTS_TWICE.replace("Send(1, 0, 0), ", ""), 1, "unmatched receive"),
        (UNMATCHED, 1, "unmatched send"),
        (
            STAR.replace("size, 1,", "size, 2,").replace("Send(0, r, 0", "Send(0, r, 1"),
            1,
            "wrong chunk",
        ),
        (DEADLOCKS, 1, "deadlock"),
        (RAISES, 1, "NameError: name 'sise'"),
        ("def build(size)", 1, "SyntaxError"),
        ("raise SystemExit(0)", 1, "SystemExit: 0"),
        (
            MISSES + "from pynccl.algorithms import check\nassert check(build(5)) == []",
            1,
            "missed: at the end",
        ),
        (STAR + "assert build(5).size == 4", 1, "assert build(5).size == 4"),
    ],
    ids=lambda value: str(value).strip()[:20],
)
def test_a_faulty_file_is_explained_and_replaces_an_earlier_page(
    explain, tmp_path, source, code, message
):
    (tmp_path / "mine.py").write_text(source)
    (tmp_path / "page.html").write_text("an earlier page")
    for output in ("", "--html page.html"):
        result = explain(f"all_reduce --algorithm mine.py --ranks 2 {output}")
        assert result[0] == code and message in words(result[2])
        assert "own.py" not in result[2]  # a traceback is of the user's code alone
    assert message in data_of(tmp_path / "page.html")["problems"][0]


def test_the_manuals_template_leaves_the_verdict_to_the_checker(explain, tmp_path):
    manual = (Path(__file__).resolve().parents[2] / "docs/teaching.md").read_text()
    template = re.search(r"# star.py.*?(?=```)", manual, re.S)[0]
    (tmp_path / "star.py").write_text(template.replace(", reduce=True", ""))
    code, out, err = explain("all_reduce --algorithm star.py --ranks 3")
    assert code == 1 and out.count("..2?") == 3
    assert "chunk 0 on ranks 0-2 lacks the contribution of ranks 0, 1" in err


@pytest.mark.parametrize("target", ["mine.py", "./mine.py", "hard.html", "soft.html", "notes.txt"])
def test_a_page_overwrites_nothing_but_a_page(explain, tmp_path, target):
    for name in ("mine.py", "notes.txt"):
        (tmp_path / name).write_text(STAR)
    os.link("mine.py", "hard.html")
    os.symlink("notes.txt", "soft.html")
    code, _, err = explain(f"all_reduce --algorithm mine.py --html {target}")
    assert code == 2 and "would overwrite" in err
    assert (tmp_path / target).read_text() == STAR


def test_a_page_of_any_name_can_be_written_again(explain):
    assert [explain("broadcast --ranks 1 --html page")[0] for _ in range(2)] == [0, 0]


def test_a_file_runs_as_under_python(explain, tmp_path):
    folder = tmp_path / "homework"
    folder.mkdir()
    for name in ("early_neighbour", "late_neighbour"):
        (folder / f"{name}.py").write_text(STAR)
    (folder / "mine.py").write_text(
        "import dataclasses, sys, early_neighbour\n"
        "assert sys.argv == ['homework/mine.py'] and __file__.endswith('mine.py')\n"
        "@dataclasses.dataclass\nclass Options:\n    size: 'int'\n"
        "def build(size):\n    import late_neighbour\n    return late_neighbour.build(size)\n"
        "if __name__ == '__main__':\n    sys.exit(3)\n"
    )
    before = list(sys.path), list(sys.argv)
    assert explain("all_reduce --algorithm homework/mine.py")[::2] == (0, "")
    assert (sys.path, sys.argv) == before


def test_a_file_name_stays_text(explain, tmp_path):
    name = "<img src=x>$data\x1b[2J.py"
    (tmp_path / name).write_text(COUNTS_TWICE)
    assert "\x1b" not in explain("all_reduce --ranks 2 --algorithm", name)[1]
    explain("all_reduce --ranks 2 --html page.html --algorithm", name)
    page = (tmp_path / "page.html").read_text()
    assert "<img" not in page and "&lt;img src=x&gt;$data" in page


def test_the_page_is_one_file_that_refers_to_no_other(explain, tmp_path):
    assert explain("all_reduce --html ring.html")[0] == 0
    [page] = tmp_path.iterdir()
    assert not re.search(r"\b(src|href)=|url\(|@import", page.read_text())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("gather", "invalid choice: 'gather'"),
        ("broadcast --algorithm tree", "broadcast has no algorithm 'tree'; use ring"),
        ("all_reduce --algorithm absent.py", "there is no file 'absent.py'"),
        ("all_reduce --ranks 0", "--ranks must be from 1"),
        ("all_reduce --ranks 1025 --html page.html", "from 1 to 1024 with --html"),
        ("all_reduce --ranks 1025 --algorithm mine.py", "from 1 to 1024 for your own file"),
        ("all_reduce --ranks 200 --channels 2 --follow 1", "from 1 to 128"),
        ("all_reduce --channels 0", "--channels must be from 1 to 8"),
        ("all_reduce --channels 9", "--channels must be from 1 to 8"),
        ("all_reduce --channels 2 --algorithm mine.py", "for the built-in algorithms only"),
        ("all_to_all --algorithm ring", "use pairwise, bruck"),
        ("all_reduce --inside 5", "'5' is not a latency"),
        ("all_reduce --between 5,0", "'5,0' is not a latency"),
        ("all_reduce --between nan,1", "'nan,1' is not a latency"),
        ("all_reduce --ranks 300 --follow 1", "from 1 to 256"),
        ("all_reduce --follow 4", "--follow must be a rank from 0 to 3"),
        ("all_reduce --root 1", "--root is for"),
        ("reduce --root -1", "--root must be a rank from 0 to 3"),
        ("all_reduce --nodes 3", "--nodes must divide"),
        ("all_reduce --nodes 0", "--nodes must divide"),
        ("all_reduce --bandwidth nan", "--bandwidth must be"),
        ("all_reduce --html absent/page.html", "cannot write 'absent/page.html'"),
    ],
)
def test_bad_flags_are_named(explain, flags, message):
    code, out, err = explain(flags)
    assert (code, out) == (2, "") and message in err
