"""`sentence-transformers` on texts of mixed lengths, as a service gets them: tokenising included."""

import random
from functools import partial

from ..harness import contest, report
from ..harness.contest import OURS
from ..harness.models import Entry, Model, measure
from .settings import Settings

_TEXTS = 32
_WORDS = "the ferry leaves at dawn if wind allows and returns before tide turns with bread rope paint stamps"


def _texts() -> list[str]:
    rng = random.Random(0)
    return [" ".join(rng.choices(_WORDS.split(), k=rng.randint(3, 90))) for _ in range(_TEXTS)]


def _entry(reranks: bool, library: str) -> Entry:
    models = contest.optional("sentence_transformers")
    if reranks:
        model, given = (
            models.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2"),
            [("ferry", each) for each in _texts()],
        )
    else:
        model, given = models.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2"), _texts()
    if library == OURS:
        model = contest.optional("fastnorm.torch").optimize(model, skip_padding=not reranks)
    return Entry(partial(model.predict if reranks else model.encode, given))


def tabulate(settings: Settings) -> str:
    """Check and time both calls."""
    rows, libraries = [], dict.fromkeys([OURS, "torch"], "float32")
    for title, reranks in ("`SentenceTransformer.encode`", False), ("`CrossEncoder.predict`", True):
        if settings.selects(title):
            times, _ = measure(Model(title, partial(_entry, reranks), libraries), libraries, settings.rounds or 4)
            rows.append([title, *report.library_cells(times, libraries), report.lead_cell(contest.lead(times))])
    return report.table([f"MiniLM on {_TEXTS} texts of 3 to 90 words", OURS, "Eager", "Lead"], rows)
