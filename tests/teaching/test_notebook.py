"""What a notebook shows for a schedule. test_page.py opens it in a browser."""

import html
import re

import numpy as np
import pytest

from pynccl.algorithms import Recv, Schedule, Send, schedule


def page_of(shown):
    frame = re.fullmatch(r'<iframe [^<>]* srcdoc="([^"<>]*)"></iframe>', shown._repr_html_())
    assert 'sandbox="allow-scripts"' in frame[0]
    return html.unescape(frame[1])


@pytest.mark.parametrize(
    ("shown", "title"),
    [
        (schedule("all_reduce", "tree", 5), "all_reduce by tree on 5 ranks"),
        (schedule("reduce", "ring", 3, root=2), "reduce by ring on 3 ranks, root 2"),
        (schedule("all_to_all", "bruck", 4), "all_to_all by bruck on 4 ranks"),
        (
            schedule("all_reduce", "hierarchical", 4, nodes=2, channels=2),
            "all_reduce by hierarchical on 4 ranks in 2 nodes, 2 channels",
        ),
        (
            Schedule("broadcast", np.int64(2), np.int64(3), [], root=np.int64(1)),
            "broadcast by this schedule on 2 ranks, root 1",
        ),
    ],
    ids=["tree", "root", "all_to_all", "nodes and channels", "own"],
)
@pytest.mark.slow
def test_a_schedule_is_the_page_of_explain(shown, title):
    assert f"<h1>{title}</h1>" in page_of(shown)


def test_a_changed_schedule_is_drawn_as_it_is_now():
    ring = schedule("all_reduce", "ring", 3)
    assert "by ring" in page_of(ring)
    ring.steps.pop()
    page = page_of(ring)
    assert "by this schedule" in page and '"problems":["missed' in page


def test_a_schedule_that_cannot_run_shows_its_problems_as_text():
    shown = Schedule("broadcast", 2, 1, [[Send(0, 1, 0), "<img src=x>"]])._repr_html_()
    assert "malformed" in shown and "&lt;img src=x&gt;" in shown and "<img" not in shown
    assert "unmatched receive" in page_of(Schedule("broadcast", 2, 1, [[Recv(1, 0, 0)]]))


def test_a_large_schedule_says_why_it_is_not_drawn():
    assert "Up to 64 are drawn" in schedule("all_reduce", "tree", 65)._repr_html_()
    assert "too many to draw" in Schedule("broadcast", 2, 10**9, [])._repr_html_()
