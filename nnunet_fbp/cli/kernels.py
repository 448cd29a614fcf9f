"""nnunet-fbp profile, compare, adapt, calibrate and measure."""

import json
from argparse import ArgumentParser, Namespace, _SubParsersAction
from pathlib import Path

from nnunet_fbp.cli.common import (
    MODEL_HELP,
    SCANS_HELP,
    add_command,
    add_filter_option,
    add_overwrite_option,
    add_series_option,
    add_target_options,
    claim,
    target_options,
)


def add_commands(commands: _SubParsersAction[ArgumentParser]) -> None:
    """Add the commands."""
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
    adapt.add_argument(
        "-o", dest="output", type=Path, required=True, metavar="OUT", help="a folder, or for one scan a file"
    )
    add_target_options(adapt)
    adapt.add_argument("--dicom", action="store_true", help="write each DICOM series as a new, derived series")
    adapt.add_argument("--air-voxels", type=int, metavar="N", help="measure at most this much noise in each scan")

    calibrate = add_command(commands, "calibrate", _calibrate)
    calibrate.add_argument("sharp", type=Path, metavar="SHARP", help="a scan with the kernel to start from, or several")
    calibrate.add_argument("soft", type=Path, metavar="SOFT", help="the same acquisitions with the kernel to reach")
    calibrate.add_argument(
        "-o", dest="output", type=Path, required=True, metavar="FILE", help="where to save it, as JSON"
    )

    measure = add_command(commands, "measure", _measure)
    measure.add_argument("scans", type=Path, metavar="SCANS", help=SCANS_HELP)
    measure.add_argument("labels", type=Path, metavar="LABELS", help="a label map from any tool, or a folder of them")
    measure.add_argument("-o", dest="output", type=Path, required=True, metavar="TABLE.csv")
    measure.add_argument("-m", dest="model", help=f"to name the labels: {MODEL_HELP}")
    add_target_options(measure)
    for command in (profile, compare, adapt, calibrate, measure):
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
    from nnunet_fbp.adaptation.api import compare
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
            print(f"A and B may have the same kernel, to within σ = {fit.tolerance_mm:.2f} mm.")
        for flag in fit.flags:
            print(f"Note: {flag}.")
    if args.plot:
        from nnunet_fbp.evaluation.kernel_pictures import draw_comparison

        examples = example_scan(args.a, a, args.series), example_scan(args.b, b, args.series)
        draw_comparison(a, b, fit, examples, args.plot, stamp)


def _adapt(args: Namespace) -> None:
    """Filter scans toward another kernel."""
    from nnunet_fbp.workflows.adapt import adapt_files

    options = target_options(args) | {"series": args.series, "air_voxels": args.air_voxels, "dicom": args.dicom}
    for line in adapt_files(
        args.scans, args.reference, args.output, args.failures, overwrite=args.overwrite, **options
    ):
        print(line)


def _calibrate(args: Namespace) -> None:
    """Fit the filter between two kernels from one acquisition that was reconstructed with both."""
    from nnunet_fbp.adaptation.calibration import calibrate

    stamp = claim(args, "calibrate", [args.sharp, args.soft], args.output)
    calibration = calibrate(args.sharp, args.soft, series=args.series)
    calibration.save(args.output, stamp)
    print(calibration.describe())


def _measure(args: Namespace) -> None:
    """Measure each organ's volume and density, with the emphysema scores LAA-950 and Perc15."""
    from nnunet_fbp.predict.measurements import is_unchanged_table, write_measurements
    from nnunet_fbp.scans.outputs import Output, check_ending, check_outputs, stamp_of
    from nnunet_fbp.workflows.measure import measure

    check_ending(args.output, ".csv")
    stamp = stamp_of("measure", args.scans, args.labels)
    check_outputs([Output(args.output, lambda: is_unchanged_table(args.output, stamp))], overwrite=args.overwrite)
    options = target_options(args) | {
        name: getattr(args, name) for name in ("reference", "model", "series", "failures")
    }
    rows = measure(args.scans, args.labels, **options)
    if rows or not args.failures:
        write_measurements(rows, args.output, stamp)
        print(f"{len(rows)} organs of {len({row['case'] for row in rows})} scans are measured in {args.output}.")
    for case, why in {row["case"]: row["harmonisation"] for row in rows if row.get("harmonised") is False}.items():
        print(f"  {case} is not harmonised: {why}.")
