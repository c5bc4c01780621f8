"""`pynccl explain` in the terminal, and its page as a file."""

import re

import pytest
from teaching.cases import BUILT_IN, COUNTS_TWICE

from pynccl._cli import main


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


def test_a_students_schedule_is_shown_and_judged(explain, tmp_path):
    (tmp_path / "mine.py").write_text(COUNTS_TWICE)
    code, out, err = explain("all_reduce --algorithm mine.py --ranks 2")
    assert code == 1 and "0!*" in out and "counted twice" in err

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
        (
            COUNTS_TWICE.replace("[there, back]", "[there[:1] + back[:1], there[1:] + back[1:]]"),
            1,
            "deadlock",
        ),
    ],
    ids=["no build", "no return", "other collective", "unmatched", "deadlock"],
)
def test_a_faulty_file_is_explained(explain, tmp_path, source, code, message):
    (tmp_path / "mine.py").write_text(source)
    result = explain("all_reduce --algorithm mine.py --ranks 2")
    assert result[0] == code and message in words(result[2])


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
        ("all_reduce --ranks 65 --html page.html", "from 1 to 64 with --html"),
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
