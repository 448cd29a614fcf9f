"""Working through many cases, of which any may fail.

Every command follows one rule: a case that fails is logged at once and does not stop the others, and the
command ends with the list of failures and exit status 1.
"""

import logging
from collections.abc import Callable, Collection, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.threads import thread_imap

log = logging.getLogger(__name__)


class _Named(Protocol):
    @property
    def name(self) -> str: ...


def progress[T](
    items: Iterable[T], title: str, total: int | None = None, unit: str = "scan", *, shown: bool = True
) -> Iterator[T]:
    """Yield the items under a bar with the time left, on standard error."""
    with logging_redirect_tqdm([logging.getLogger("nnunet_fbp")]):
        # A log file gets the bar of scans, but not a bar of tiles for each of them.
        hidden = True if not shown else False if unit == "scan" else None
        yield from tqdm(items, title, total, unit=unit, disable=hidden, delay=1, mininterval=1, leave=unit == "scan")


@dataclass(frozen=True)
class Failure:
    """What to tell the user of a case that failed."""

    message: str


def attempt[T](work: Callable[[], T]) -> T | Failure:
    """Return the result of some work on one case, or its failure."""
    try:
        return work()
    except Exception as error:
        log.debug("The failure in full:", exc_info=error)
        return Failure(str(error) if isinstance(error, FBPError) else f"{type(error).__name__}: {error}")


def attempts[C: _Named, T](
    cases: Collection[C], work: Callable[[C], T], at_once: int = 1
) -> Generator[tuple[C, T | Failure]]:
    """Yield each case with its result or failure, working on up to `at_once` of them at a time."""
    return thread_imap(lambda case: (case, attempt(lambda: work(case))), cases, at_once)


class Failures(dict[str, str]):
    """Why each case failed, by name."""

    def sift[C: _Named, T](self, outcomes: Iterable[tuple[C, T | Failure]]) -> Iterator[tuple[C, T]]:
        """Yield the cases that succeeded with their results, and note and log the others."""
        for case, outcome in outcomes:
            if isinstance(outcome, Failure):
                self[case.name] = outcome.message
                log.error("%s failed: %s", case.name, outcome.message)
            else:
                yield case, outcome

    def each[C: _Named, T](
        self, cases: Collection[C], title: str, work: Callable[[C], T], at_once: int = 1
    ) -> dict[C, T]:
        """Return the result of each case that does not fail, under a progress bar with this title."""
        with closing(attempts(cases, work, at_once)) as outcomes:
            return dict(self.sift(progress(outcomes, title, len(cases))))

    def check(self) -> None:
        """Raise a summary, if anything failed."""
        if self:
            lines = "".join(f"\n  {name}: {message}" for name, message in self.items())
            raise FBPError(f"{len(self)} scan{'s' * (len(self) > 1)} failed:{lines}")
