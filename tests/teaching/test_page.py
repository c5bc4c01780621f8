"""The page of `pynccl explain --html`, driven in headless Chromium."""

import re
import shutil

import pytest
from teaching.browser import Browser
from teaching.cases import BUILT_IN, COUNTS_TWICE

from pynccl._cli import main
from pynccl.algorithms import Recv, schedule

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")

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

    def show(collective="all_reduce", algorithm="ring", ranks=4, **window):
        flags = ["--algorithm", algorithm, "--ranks", str(ranks), "--html", str(page)]
        main(["explain", collective, *flags])
        browser.open(page, **window)

    yield show
    assert browser.errors == []
    assert browser.requests == [page.as_uri()]


def position(browser):
    return int(browser.each("#slider", "element.value")[0])


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


@pytest.mark.parametrize("ranks", [1, 3, 4, 13])
@pytest.mark.parametrize(("collective", "algorithm"), BUILT_IN)
def test_every_step_shows_what_the_schedule_does(browser, show, collective, algorithm, ranks):
    show(collective, algorithm, ranks)
    shown = schedule(collective, algorithm, ranks)
    assert len(browser.each(".node")) == ranks * (2 if algorithm == "tree" else 1)

    has_input = {"broadcast": lambda r, c: r == 0, "all_gather": lambda r, c: r == c}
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
        colours = [set(re.findall(r"oklch\(.*?\)", stripes)) for _, stripes in cells]
        assert list(map(len, colours)) == list(map(len, held.values()))
        pairs = {(recv.peer, recv.rank) for recv in recvs}
        assert {(n[0], n[-1]) for n in map(numbers, browser.each("#transfers li"))} == pairs
        arrows = {(r.peer, r.rank, r.chunk if algorithm == "tree" else 0) for r in recvs}
        assert len(browser.each(".arrow")) == len(arrows)

    results = ranks * shown.chunks // (ranks if collective in ("reduce", "reduce_scatter") else 1)
    assert len(browser.each("#buffers td.done")) == results


def test_buttons_step_and_stop_at_the_ends(browser, show):
    show()
    looks = "[element.innerHTML, element.title, element.className, element.style.cssText]"
    start = browser.each("#buffers td", looks)
    for button, expected in [("back", 0), ("next", 1), ("last", 6), ("next", 6), ("back", 5)]:
        browser.click(f"#{button}")
        assert position(browser) == expected
    assert browser.each("#status") == ["Step 4: copy (5 of 6 done)"]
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


def test_the_model_is_drawn_and_labelled(browser, show):
    show()
    assert "a model, not a measurement" in browser.each("#model:not([hidden]) h2")[0]
    assert len(browser.each("#chart .curve")) == len(browser.each("#choices tbody tr")) == 6


@pytest.mark.parametrize("algorithm", ["ring", "tree", "halving_doubling"])
def test_the_page_fits_a_phone(browser, show, algorithm):
    show(algorithm=algorithm, ranks=13, width=390)
    assert browser.each("html", "element.scrollWidth - element.clientWidth") == [0]


def test_a_wrong_schedule_shows_its_fault(browser, show, tmp_path):
    mine = tmp_path / "<b>mine.py"
    mine.write_text(COUNTS_TWICE)
    show(algorithm=str(mine), ranks=2)
    assert browser.each("h1") == ["all_reduce by <b>mine.py on 2 ranks"]
    assert browser.each("#problems:not([hidden]) li")[0].startswith("counted twice")
    browser.press("End")
    assert browser.each("#buffers td.wrong", "element.title") == ["from ranks 0, 1 (twice)"]
