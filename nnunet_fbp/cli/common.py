"""What all commands share: messages on standard error, and the exit status."""

import atexit
import gc
import logging
import sys
from argparse import ArgumentParser, Namespace, _ActionsContainer, _SubParsersAction
from collections.abc import Callable, Sequence
from io import TextIOWrapper
from pathlib import Path
from typing import Any

from nnunet_fbp._support.cores import limited_threads
from nnunet_fbp._support.errors import FBPError

Command = Callable[[Namespace], None]

SCANS_HELP = "a scan (NIfTI, NRRD, MHA or a DICOM folder) or a folder of scans"
REFERENCE_HELP = "scans with the kernel to aim at, their profile, a model, or 'soft' for a typical soft-tissue kernel"
MODEL_HELP = "a model folder, or 'starter'"
WHOLE_MODEL_HELP = "a model folder, 'starter', 'totalsegmentator', 'totalsegmentator-fast', or a parts file"


def add_filter_option(parser: _ActionsContainer) -> None:
    """Add --filter."""
    parser.add_argument("--filter", choices=("auto", "gaussian"), default="auto", help="'gaussian' is the paper's form")


def add_target_options(parser: _ActionsContainer) -> None:
    """Add --reference, and what `target_options` returns."""
    add = parser.add_argument
    add("--reference", metavar="REF", help=REFERENCE_HELP)
    add("--calibration", type=Path, metavar="FILE", help="the filter from nnunet-fbp calibrate, in place of a fit")
    add("--sigma", dest="sigma_mm", type=float, metavar="MM", help="this Gaussian for every scan, in place of a fit")
    add("--match", nargs="+", choices=("thickness", "noise"), default=[], help="take these to the reference's too")
    add_filter_option(parser)


def target_options(args: Namespace) -> dict[str, Any]:
    """Return the keywords of `adapt` that say how scans are changed."""
    named = {name: getattr(args, name) for name in ("calibration", "sigma_mm", "match")}
    return named | {"gaussian": args.filter == "gaussian"}


def add_series_option(parser: _ActionsContainer) -> None:
    """Add --series."""
    text = "keep DICOM series by number, UID, description or kernel"
    parser.add_argument("--series", nargs="+", default=[], metavar="TEXT", help=text)


def add_all_slices_option(parser: _ActionsContainer) -> None:
    """Add --all-slices."""
    parser.add_argument("--all-slices", action="store_true", help="let the report scroll through every scan")


def add_overwrite_option(parser: _ActionsContainer) -> None:
    """Add --overwrite."""
    text = "replace files that this command did not write from the same source, but never an input or a CT"
    parser.add_argument("--overwrite", action="store_true", help=text)


def add_threads_option(parser: _ActionsContainer) -> None:
    """Add --threads."""
    parser.add_argument("--threads", type=int, metavar="N", help="default: every core that this process may use")


def claim(
    args: Namespace, command: str, sources: Sequence[Path | str], *paths: Path | None, inputs: Sequence[Path] = ()
) -> str:
    """Refuse to go on if one of a command's small outputs is someone else's file, and return their stamp."""
    from nnunet_fbp.scans.outputs import Output, check_outputs, stamp_of

    stamp = stamp_of(command, *sources)
    outputs = [Output.stamped(path, stamp) for path in paths if path]
    check_outputs(outputs, [*map(Path, sources), *inputs], overwrite=args.overwrite)
    return stamp


def run(parser: ArgumentParser, arguments: Sequence[str] | None) -> int:
    """Run the arguments' `command`, list the cases that it put into `failures`, and return the exit status."""
    if isinstance(sys.stdout, TextIOWrapper):  # A console may lack σ, and a file's name may be no text at all.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parser.parse_args(arguments)
    atexit.register(_skip_last_collection)
    for package in ("nnunet_fbp", "localizer"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.DEBUG if getattr(args, "verbose", False) else logging.INFO)
    try:
        with limited_threads(args.threads):
            from nnunet_fbp._support.batch import Failures

            args.failures = Failures()
            args.command(args)
        args.failures.check()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    except (ValueError, OSError) as error:
        from atlas import AtlasError
        from localizer import LocalizerError

        if not isinstance(error, FBPError | AtlasError | LocalizerError | OSError):
            raise
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 1
    return 0


def _skip_last_collection() -> None:
    """Collecting the libraries' objects is a tenth of a small run. Those of torch's compiler would be called leaks."""
    if "torch" not in sys.modules:
        gc.freeze()


def add_command(commands: _SubParsersAction[ArgumentParser], name: str, command: Command) -> ArgumentParser:
    """Add a command whose help is its function's docstring."""
    parser = commands.add_parser(name, help=command.__doc__, description=command.__doc__)
    parser.set_defaults(command=command)
    add_threads_option(parser)
    return parser
