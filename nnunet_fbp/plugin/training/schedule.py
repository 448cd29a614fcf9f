"""Fitting a schedule into a given time, and a split into a few cases."""

from collections.abc import Sequence

from nnunet_fbp._support.files import Json

FOLDS = 5
_FIRST_STEPS = 3  # are only there to be timed


class Clock:
    """Gives each epoch the steps that let the last one end on time, so that the learning rate runs its course."""

    def __init__(self, minutes: float, epochs: int) -> None:
        self._seconds, self._epochs = 60 * minutes, epochs
        self._steps = 0

    @property
    def has_started(self) -> bool:
        """Whether this run has had an epoch."""
        return bool(self._steps)

    def steps(self, durations: Sequence[float]) -> int:
        """Return the next epoch's steps, given the seconds of all before it, also those of an earlier run."""
        if not self._steps:
            self._steps = _FIRST_STEPS
        else:
            share = (self._seconds - sum(durations)) / (self._epochs - len(durations))
            self._steps = max(1, round(self._steps * share / durations[-1]))
        return self._steps


def small_split(names: Sequence[str]) -> list[Json]:
    """Return five folds of fewer than five cases, each of which holds one out. A single case validates itself."""
    held_out = [names[fold % len(names)] for fold in range(FOLDS)]
    return [{"train": [name for name in names if name != own] or [own], "val": [own]} for own in held_out]
