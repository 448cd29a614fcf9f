"""Working through many cases, of which any may fail."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from nnunet_fbp.errors import FBPError
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.threads import thread_imap

log = logging.getLogger(__name__)
T = TypeVar("T")


def progress(
    items: Iterable[T], title: str, total: int | None = None, unit: str = "scan", *, shown: bool = True
) -> Iterator[T]:
    """Yield the items under a bar with the time left, on standard error."""
    with logging_redirect_tqdm([logging.getLogger("nnunet_fbp")]):
        # A log file gets the bar of scans, but not a bar of tiles for each of them.
        hidden = True if not shown else False if unit == "scan" else None
        yield from tqdm(items, title, total, unit=unit, disable=hidden, delay=1, mininterval=1, leave=unit == "scan")


def explain(error: Exception) -> str:
    """Return what to tell the user of a case that failed."""
    log.debug("The failure in full:", exc_info=error)
    return str(error) if isinstance(error, FBPError) else f"{type(error).__name__}: {error}"


class Failures(dict[str, str]):
    """Why each case failed, by name."""

    def add(self, name: str, message: str) -> None:
        """Note and log a failure."""
        self[name] = message
        log.error("%s failed: %s", name, message)

    def each(self, cases: Collection[Case], title: str, work: Callable[[Case], T], at_once: int = 1) -> dict[Case, T]:
        """Return the result of each case that does not fail, working on up to `at_once` of them at a time."""

        def attempt(case: Case) -> dict[Case, T]:
            try:
                return {case: work(case)}
            except Exception as error:
                self.add(case.name, explain(error))
                return {}

        attempts = thread_imap(attempt, cases, at_once) if at_once > 1 else map(attempt, cases)
        return {case: result for done in progress(attempts, title, len(cases)) for case, result in done.items()}

    def check(self) -> None:
        """Raise a summary, if anything failed."""
        if self:
            lines = "".join(f"\n  {name}: {message}" for name, message in self.items())
            raise FBPError(f"{len(self)} scan{'s' * (len(self) > 1)} failed:{lines}")
