"""Where a report goes, which commands must know before they start their work."""

from pathlib import Path

from nnunet_fbp.scans.outputs import Output, check_ending, holds, stamp_of
from nnunet_fbp.scans.volumes import ending_of

_IN_EVERY_REPORT = "Research software, not for clinical use. This file holds pictures of the patients"


def report_output(results: Path, path: Path | None = None) -> Output:
    """Return the report of some results. A report in their own folder is theirs, even if that folder was moved."""
    own = (results.parent if ending_of(results) else results) / "report.html"
    check_ending(path or own, ".html", ".htm")
    if path is None or path.resolve() == own.resolve():
        return Output(own, lambda: holds(own, _IN_EVERY_REPORT))
    return Output.stamped(path, stamp_of("report", results))
