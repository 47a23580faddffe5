"""asv: the example models, alone and against their peers. Each is skipped if its weights or peers are missing."""

from .harness import contest, models
from .harness.timing import BatchTimed


class Alone(BatchTimed):
    """Our time."""

    param_names = ("model",)
    params = (list(models.MODELS),)

    def setup(self, name: str) -> None:
        self.prepare(lambda: models.MODELS[name].build(contest.OURS))

    def time_model(self, name: str) -> None:
        self.run()


class Compared:
    """The inverse of our lead, since asv takes every rise for a regression. Fails if the results disagree."""

    param_names = ("model",)
    params = (list(models.MODELS),)
    unit = "our time / fastest peer's"

    def setup(self, name: str) -> None:
        # asv honours a skip only if `setup` raises it.
        self.times, _ = models.measure(models.MODELS[name], rounds=2)

    def track_against_peers(self, name: str) -> float:
        return 1 / contest.lead(self.times)
