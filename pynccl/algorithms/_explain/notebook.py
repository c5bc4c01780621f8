"""A schedule as a notebook shows it: the page of `pynccl explain`, in a frame of its own."""

from __future__ import annotations

import html
from collections.abc import Iterator

from .._algorithms import ALGORITHMS
from .._builders import outline
from .._check import check_form, first_few
from .._outline import Ranks, spell_out
from .._schedule import Schedule, chunks_per_buffer, is_whole
from .._simulate import traffic_of
from . import page
from .costs import MOST_CHANNELS_SIMULATED
from .story import Explanation, tell
from .subject import Subject

HEIGHT = 620  # pixels
MOST_CELLS = MOST_CHANNELS_SIMULATED * page.MOST_RANKS_DRAWN**2  # of the table of chunks


def show(schedule: Schedule) -> str:
    """HTML for any schedule, also one that is wrong or too large to draw."""
    if is_whole(schedule.size) and schedule.size > page.MOST_RANKS_DRAWN:
        return _paragraphs(
            [
                f"A schedule for {schedule.size} ranks. Up to {page.MOST_RANKS_DRAWN} are drawn, "
                "and simulate() gives the time of any number."
            ]
        )
    if problems := check_form(schedule):
        return _paragraphs(["The schedule is wrong:", *first_few(problems)])
    ranks = Ranks(int(schedule.size), int(schedule.nodes), int(schedule.root))
    if (
        ranks.size * chunks_per_buffer(schedule.collective, ranks.size, schedule.chunks)
        > MOST_CELLS
    ):
        return _paragraphs([f"A schedule with {schedule.chunks} chunks, too many to draw."])

    unnamed = Subject(schedule.collective, "this schedule", ranks)
    story = tell(next(_recognized(schedule, ranks), unnamed), schedule)
    traffic = {} if story.problems else {ranks: traffic_of(schedule, ranks.nodes)}
    text = page.render(Explanation(story.subject, story, traffic, story.problems))
    # The sandbox keeps the page's script, style and keys apart from the notebook's.
    return (
        f'<iframe title="{html.escape(story.subject.title)}" sandbox="allow-scripts" '
        f'style="width: 100%; height: {HEIGHT}px; border: 0" srcdoc="{html.escape(text)}"></iframe>'
    )


def _recognized(schedule: Schedule, ranks: Ranks) -> Iterator[Subject]:
    """The built-in algorithms with exactly these steps. A changed schedule is none of them."""
    collective = schedule.collective
    for algorithm in ALGORITHMS[collective]:
        channels, rest = divmod(
            int(schedule.chunks), outline(collective, algorithm, ranks, 1).chunks
        )
        if not rest and channels <= MOST_CHANNELS_SIMULATED:
            steps = outline(collective, algorithm, ranks, channels).steps
            if [spell_out(step) for step in steps] == schedule.steps:
                yield Subject(collective, algorithm, ranks, channels)


def _paragraphs(texts: list[str]) -> str:
    return "".join(f"<p>{html.escape(text)}</p>" for text in texts)
