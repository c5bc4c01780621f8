"""The page of `pynccl explain --html`, driven in headless Chromium."""

import re
import shutil
from pathlib import Path

import pytest
from teaching.browser import Browser
from teaching.cases import BUILT_IN, COUNTS_TWICE, DEADLOCKS, MISSES, RAISES, UNMATCHED

from pynccl._cli import main
from pynccl.algorithms import Recv, schedule

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
LEGIBILITY = Path(__file__).with_name("legibility.js").read_text()
LAPTOP, PHONE = (1366, 768), (390, 844)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(CHROMIUM is None, reason="needs chromium on PATH"),
]


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(CHROMIUM, tmp_path_factory.mktemp("profile")) as browser:
        yield browser


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. Afterwards it must have had no error and have fetched nothing."""
    page = tmp_path / "page.html"

    def show(collective="all_reduce", algorithm="ring", ranks=4, more="", **window):
        flags = [
            "--algorithm",
            algorithm,
            "--ranks",
            str(ranks),
            "--html",
            str(page),
            *more.split(),
        ]
        main(["explain", collective, *flags])
        browser.open(page, **window)

    yield show
    assert browser.errors == []
    assert browser.requests == [page.as_uri()]


def position(browser):
    return int(browser.each("#slider", "element.value")[0])


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


@pytest.mark.parametrize(
    ("ranks", "nodes", "channels"), [(1, 1, 1), (3, 3, 1), (4, 4, 1), (13, 13, 1), (6, 2, 2)]
)
@pytest.mark.parametrize(
    ("collective", "algorithm"), [case for case in BUILT_IN if case[0] != "all_to_all"]
)
def test_every_step_shows_what_the_schedule_does(
    browser, show, collective, algorithm, ranks, nodes, channels
):
    show(collective, algorithm, ranks, f"--nodes {nodes} --channels {channels}")
    shown = schedule(collective, algorithm, ranks, nodes=nodes, channels=channels)
    two_trees = algorithm == "tree" and nodes == ranks
    assert len(browser.each(".node")) == ranks * (2 if two_trees else 1)

    has_input = {"broadcast": lambda r, c: r == 0, "all_gather": lambda r, c: r == c // channels}
    held = {
        (rank, chunk): [rank] if has_input.get(collective, lambda r, c: True)(rank, chunk) else []
        for rank in range(ranks)
        for chunk in range(shown.chunks)
    }
    for step in shown.steps:
        before = dict(held)
        recvs = [action for action in step if isinstance(action, Recv)]
        for recv in recvs:
            own = held[recv.rank, recv.chunk] if recv.reduce else []
            held[recv.rank, recv.chunk] = sorted(own + before[recv.peer, recv.chunk])
        browser.press("ArrowRight")

        cells = browser.each("#buffers td", "[element.title, element.style.backgroundImage]")
        assert [numbers(title) for title, _ in cells] == list(held.values())
        if browser.each("#buffers.counted"):
            counts = list(map(int, browser.each("#buffers td")))
        else:
            counts = [len(set(re.findall(r"oklch\(.*?\)", stripes))) for _, stripes in cells]
        assert counts == list(map(len, held.values()))
        pairs = {(recv.peer, recv.rank) for recv in recvs}
        sentences = browser.each("#transfers li", "element.firstChild.data")
        assert {(n[0], n[-1]) for n in map(numbers, sentences)} == pairs
        arrows = {(r.peer, r.rank, r.chunk if two_trees else r.chunk % channels) for r in recvs}
        assert len(browser.each(".arrow")) == len(arrows)

    results = ranks * shown.chunks // (ranks if collective in ("reduce", "reduce_scatter") else 1)
    assert len(browser.each("#buffers td.done")) == results


@pytest.mark.parametrize("algorithm", ["pairwise", "bruck"])
def test_all_to_all_shows_where_every_chunk_is(browser, show, algorithm):
    show("all_to_all", algorithm, 5)
    places = [chunk // 5 for chunk in range(25)]
    for step in schedule("all_to_all", algorithm, 5).steps:
        for recv in (action for action in step if isinstance(action, Recv)):
            places[recv.chunk] = recv.rank
        browser.press("ArrowRight")
        assert browser.each("#buffers td", "element.title") == [f"on rank {r}" for r in places]
        assert browser.each("#buffers td") == [f"{c}on {r}" for c, r in enumerate(places)]
        arrived = [rank == chunk % 5 for chunk, rank in enumerate(places)]
        assert browser.each("#buffers td", "element.matches('.done')") == arrived


def boxes(browser, selector):
    return browser.each(selector, "element.getBoundingClientRect().toJSON()")


def encloses(outer, inner):
    across = outer["left"] <= inner["left"] and inner["right"] <= outer["right"]
    return across and outer["top"] <= inner["top"] and inner["bottom"] <= outer["bottom"]


@pytest.mark.parametrize(("ranks", "nodes"), [(8, 2), (12, 6)])
def test_ranks_are_drawn_in_their_nodes_and_crossing_bytes_are_counted(browser, show, ranks, nodes):
    show("all_reduce", "hierarchical", ranks, f"--nodes {nodes}")
    per_node, machines = ranks // nodes, boxes(browser, ".machine")
    homes = [[encloses(box, rank) for box in machines] for rank in boxes(browser, ".node")]
    assert homes == [[node == r // per_node for node in range(nodes)] for r in range(ranks)]
    for step in range(per_node):  # the last of these is the first between nodes
        browser.press("ArrowRight")
        assert len(browser.each(".uplink.busy")) == (nodes if step == per_node - 1 else 0)
    assert browser.each(".load") == [f"{per_node} chunks"] * nodes
    browser.press("End")
    assert browser.each("#crossing")[0].endswith(f"in this step, {2 * (nodes - 1)} so far.")


@pytest.mark.parametrize("height", [768, 650])  # the whole screen, and what a browser leaves of it
@pytest.mark.parametrize(
    ("algorithm", "ranks"), [("tree", 13), ("ring", 32), ("hierarchical", 16), ("ring", 4)]
)
def test_the_steps_fit_a_small_screen_and_stay_legible(browser, show, algorithm, ranks, height):
    show(algorithm=algorithm, ranks=ranks, width=1366, height=height)
    browser.press("ArrowRight")
    window = {"left": 0, "top": 0, "right": 1366, "bottom": height}
    parts = boxes(browser, "h1, #controls, #stage .note, .node, #buffers td")
    assert all(encloses(window, part) for part in parts)
    assert min(rank["height"] for rank in boxes(browser, ".node circle")) >= 20


def test_the_status_counts_down_to_the_last_step(browser, show):
    show(ranks=2)
    for status in [
        "Start (2 steps to go)",
        "Step 0: reduce (1 more to go)",
        "Step 1: copy (the last)",
    ]:
        assert browser.each("#status") == [status]
        browser.press("ArrowRight")


@pytest.mark.parametrize("ranks", [16, 1024])
def test_simulated_times_are_plotted_beside_the_others(browser, show, ranks):
    show(algorithm="hierarchical", ranks=ranks)
    names = browser.each("#times:not([hidden]) tbody td:first-child")
    assert names == ["hierarchical", "ring", "tree", "halving_doubling"]
    assert "1024" in browser.each("#by-ranks text")
    assert browser.each("#stage", "element.checkVisibility()") == [ranks <= 64]
    curves = browser.each("#times polyline", "element.getAttribute('points')")
    assert len(curves) == 8 and not any("NaN" in points for points in curves)

    browser.evaluate("document.querySelector('#size').focus()")
    browser.press("End")
    changed = browser.each("#times polyline", "element.getAttribute('points')")
    assert changed[:4] == curves[:4] and changed[4:] != curves[4:]
    assert position(browser) == 0


def test_a_notebooks_frame_holds_a_page_that_works(browser, tmp_path):
    cell = tmp_path / "cell.html"
    cell.write_text(schedule("all_reduce", "tree", 6, nodes=3)._repr_html_(), encoding="utf-8")
    browser.open(cell)
    assert browser.errors == []
    # The sandbox keeps the notebook out of the frame, so look at its page by itself.
    [page] = browser.each("iframe", "element.srcdoc")
    cell.write_text(page, encoding="utf-8")
    browser.open(cell, width=900, height=620)
    browser.press("End")
    assert len(browser.each(".machine")) == 3 and len(browser.each("#buffers td.done")) == 12
    assert browser.errors == []


def test_buttons_step_and_stop_at_the_ends(browser, show):
    show()
    looks = "[element.innerHTML, element.title, element.className, element.style.cssText]"
    start = browser.each("#buffers td", looks)
    for button, expected in [("back", 0), ("next", 1), ("last", 6), ("next", 6), ("back", 5)]:
        browser.click(f"#{button}")
        assert position(browser) == expected
    assert browser.each("#status") == ["Step 4: copy (1 more to go)"]
    browser.click("#slider")
    assert position(browser) == 3
    browser.click("#first")
    assert browser.each("#buffers td", looks) == start


def test_the_keyboard_alone_is_enough(browser, show):
    show()
    for key, expected in [("End", 6), ("ArrowLeft", 5), ("Home", 0), ("ArrowRight", 1)]:
        browser.press(key)
        assert position(browser) == expected
    for control in ["first", "back", "play", "next"]:
        browser.press("Tab")
        assert browser.evaluate("document.activeElement.id") == control
    for key, expected in [("Enter", 2), (" ", 3), ("Tab", 3), ("Tab", 3), ("ArrowRight", 4)]:
        browser.press(key)
        assert position(browser) == expected
    assert browser.evaluate("document.activeElement.id") == "slider"


def test_play_runs_to_the_end_and_can_be_paused(browser, show):
    show(ranks=3)
    browser.press(" ")
    assert browser.each("#play") == ["Pause"]
    browser.evaluate(
        """new Promise((stopped) => new MutationObserver(stopped)
            .observe(document.querySelector("#play"), { childList: true }))"""
    )
    assert (position(browser), browser.each("#play")) == (4, ["Play"])

    browser.click("#play")  # starts over
    browser.click("#play")
    paused_at = position(browser)
    browser.evaluate("new Promise((done) => setTimeout(done, 1.5 * PLAY_MILLISECONDS))")
    assert position(browser) == paused_at < 4


@pytest.mark.parametrize("control", ["first", "back", "next", "slider"])
def test_space_plays_after_a_click(browser, show, control):
    show(ranks=8)
    browser.press("Tab")
    browser.click(f"#{control}")
    browser.press(" ")
    assert browser.each("#play") == ["Pause"]


def test_each_channel_has_its_own_arrows_and_colour(browser, show):
    show(more="--channels 2")
    browser.press("ArrowRight")
    assert len(set(browser.each(".shaft", "element.getAttribute('d')"))) == 8
    strokes = browser.each(".shaft", "getComputedStyle(element).stroke")
    assert strokes[0] != strokes[1] and strokes == strokes[:2] * 4
    heads = browser.each("#buffers thead th[title]", "getComputedStyle(element).backgroundColor")
    assert heads == strokes
    assert [int(label) % 2 for label in browser.each(".label")] == [0, 1] * 4


def test_the_fastest_times_are_marked(browser, show):
    show()
    marked = browser.each("#compared mark", "element.closest('tr').cells[0].textContent")
    assert marked == ["ring", "tree", *["halving_doubling"] * 3]  # two sizes have a tie


def test_the_model_is_drawn_and_labelled(browser, show):
    show()
    assert "a model, not a measurement" in browser.each("#model:not([hidden]) h2")[0]
    assert len(browser.each("#chart .curve")) == len(browser.each("#choices tbody tr")) == 6


def resize(browser, width, height):
    browser.resize(width, height)
    browser.evaluate("new Promise((drawn) => requestAnimationFrame(() => setTimeout(drawn)))")


def illegible(browser):
    """What cannot be read on a laptop or on a phone, in the first, a middle and the last step."""
    faults = set()
    last = int(browser.each("#slider", "element.max")[0] or 0)
    for window in (LAPTOP, PHONE):
        resize(browser, *window)
        for frame in sorted({min(1, last), last // 2, last}):
            if last:
                browser.evaluate(f"go({frame})")
            faults |= {f"{fault}, at {window[0]} px" for fault in browser.evaluate(LEGIBILITY)}
        assert browser.each("html", "element.scrollWidth - element.clientWidth") == [0]
    return sorted(faults)


@pytest.mark.parametrize(
    "flags",
    [
        "all_reduce tree 13",
        "all_reduce tree 16",
        "all_reduce tree 40",
        "all_reduce ring 8",
        "all_reduce ring 32",
        "all_reduce ring 4 --channels 2",
        "all_reduce ring 16 --nodes 4",
        "all_reduce tree 12 --nodes 6 --channels 2",
        "all_reduce hierarchical 12 --nodes 3",
        "all_reduce halving_doubling 13",
        "all_gather ring 12 --nodes 1",
        "all_to_all bruck 8",
        "all_to_all bruck 17",
        "broadcast ring 100 --between 1000000,0.001",
    ],
)
def test_all_text_can_be_read_and_no_arrow_crosses_a_rank(browser, show, flags):
    show(*flags.split(maxsplit=3))
    assert illegible(browser) == []


@pytest.mark.parametrize(
    ("fault", "style"),
    [
        ("small", ".chart { scale: 0.8 }"),
        ("overlap", "#idea { margin-top: -20px }"),
        ("cut off", "#costs { max-height: 40px; overflow: auto }"),
        ("thin", "#buffers table { width: 80px !important }"),
        ("crossed", ".node circle { r: 60px }"),
    ],
)
def test_the_check_of_legibility_finds_each_fault(browser, show, fault, style):
    show()
    browser.press("ArrowRight")
    browser.evaluate(f"document.querySelector('style').append({style!r})")
    assert any(each.startswith(fault) for each in browser.evaluate(LEGIBILITY))


@pytest.mark.parametrize(
    ("source", "message", "cells", "stuck"),
    [
        (MISSES, "missed", 12, 0),
        (UNMATCHED, "unmatched send", 12, 11),
        (DEADLOCKS, "deadlock", 12, 22),
        (RAISES, "Traceback", 0, 0),
    ],
    ids=["missed", "unmatched", "deadlock", "exception"],
)
def test_a_mistake_is_told_in_full_and_marked(
    browser, show, tmp_path, source, message, cells, stuck
):
    (tmp_path / "mine.py").write_text(source)
    show(algorithm=str(tmp_path / "mine.py"), ranks=12)
    assert browser.each("#problems li")[0].startswith(message)
    assert browser.each("td.wrong, .arrow.stuck") == []
    assert illegible(browser) == []  # ends on the last step
    assert (len(browser.each("td.wrong")), len(browser.each(".arrow.stuck"))) == (cells, stuck)


def test_a_wrong_schedule_shows_its_fault(browser, show, tmp_path):
    mine = tmp_path / "<b>mine.py"
    mine.write_text(COUNTS_TWICE)
    show(algorithm=str(mine), ranks=2)
    assert browser.each("h1") == ["all_reduce by <b>mine.py on 2 ranks"]
    assert browser.each("#problems:not([hidden]) li")[0].startswith("counted twice")
    browser.press("End")
    assert browser.each("#buffers td.wrong", "element.title") == ["from ranks 0, 1 (twice)"]
