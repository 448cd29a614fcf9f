"""nnunet-fbp profile, compare and adapt."""

import json
from argparse import ArgumentParser, Namespace, _SubParsersAction
from pathlib import Path

from nnunet_fbp.cli.common import (
    REFERENCE_HELP,
    SCANS_HELP,
    add_command,
    add_filter_option,
    add_overwrite_option,
    add_series_option,
    claim,
)


def add_commands(commands: "_SubParsersAction[ArgumentParser]") -> None:
    """Add the three commands."""
    profile = add_command(commands, "profile", _profile)
    profile.add_argument("scans", nargs="+", type=Path, metavar="SCANS", help=SCANS_HELP)
    profile.add_argument("-o", dest="output", type=Path, metavar="PROFILE.json", help="where to save the profile")

    compare = add_command(commands, "compare", _compare)
    for side in "ab":
        compare.add_argument(side, metavar=side.upper(), help="scans, a profile or 'soft'")
    compare.add_argument("--json", action="store_true", help="print JSON; sigma_mm is negative if B is the sharper")
    compare.add_argument("--plot", type=Path, metavar="FILE", help="draw the spectra, the filter and a crop")
    add_filter_option(compare)

    adapt = add_command(commands, "adapt", _adapt)
    adapt.add_argument("scans", type=Path, metavar="SCANS", help=SCANS_HELP)
    adapt.add_argument("--reference", required=True, metavar="REF", help=REFERENCE_HELP)
    adapt.add_argument(
        "-o", dest="output", type=Path, required=True, metavar="OUT", help="a folder, or for one scan a file"
    )
    add_filter_option(adapt)
    adapt.add_argument("--air-voxels", type=int, metavar="N", help="measure at most this much noise in each scan")
    for command in (profile, compare, adapt):
        add_series_option(command)
        add_overwrite_option(command)


def _profile(args: Namespace) -> None:
    """Measure the kernels of scans, into a small file that holds no image data."""
    from nnunet_fbp.adaptation.measuring import profile
    from nnunet_fbp.scans.outputs import check_ending

    if args.output:
        check_ending(args.output, ".json")
    stamp = claim(args, "profile", args.scans, args.output)
    result = profile(args.scans, args.failures, series=args.series)
    if args.output:
        result.save(args.output, stamp)
    print(*result.describe(), sep="\n")


def _compare(args: Namespace) -> None:
    """Tell which filter turns A's kernel into B's."""
    from nnunet_fbp.adaptation.decision import compare
    from nnunet_fbp.adaptation.measuring import profile
    from nnunet_fbp.workflows.adapt import example_scan

    stamp = claim(args, "compare", [args.a, args.b], args.plot)
    a, b = (profile(side, args.failures, series=args.series) for side in (args.a, args.b))
    fit = compare(a, b, gaussian=args.filter == "gaussian")
    if args.json:
        print(json.dumps(fit.as_json() | {"a": a.describe(), "b": b.describe()}, indent=2))
    else:
        print(*(f"{name}: {line}" for name, side in (("A", a), ("B", b)) for line in side.describe()), sep="\n")
        if fit.filter:
            verb = "Smoothing" if fit.filter.sigma_mm > 0 else "Sharpening"
            print(f"{verb} with a {fit.filter.shape} filter turns A into B: σ = {fit.filter.sigma_mm:.2f} mm.")
        else:
            print(f"A and B have the same kernel, to within σ = {fit.tolerance_mm:.2f} mm.")
        for flag in fit.flags:
            print(f"Note: {flag}.")
    if args.plot:
        from nnunet_fbp.evaluation.kernel_pictures import draw_comparison

        examples = example_scan(args.a, a, args.series), example_scan(args.b, b, args.series)
        draw_comparison(a, b, fit, examples, args.plot, stamp)


def _adapt(args: Namespace) -> None:
    """Filter scans toward another kernel."""
    from nnunet_fbp.workflows.adapt import adapt_files

    options = {"gaussian": args.filter == "gaussian", "series": args.series, "air_voxels": args.air_voxels}
    for line in adapt_files(
        args.scans, args.reference, args.output, args.failures, overwrite=args.overwrite, **options
    ):
        print(line)
