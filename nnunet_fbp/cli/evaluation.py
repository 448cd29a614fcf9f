"""nnunet-fbp evaluate and report."""

from argparse import ArgumentParser, Namespace, _SubParsersAction
from pathlib import Path
from typing import Any

from nnunet_fbp.cli.common import add_all_slices_option, add_command, add_overwrite_option, add_series_option


def add_commands(commands: _SubParsersAction[ArgumentParser]) -> None:
    """Add the two commands."""
    evaluate = add_command(commands, "evaluate", _evaluate)
    evaluate.add_argument("labels", type=Path, metavar="LABELS", help="true labels, or other predictions to agree with")
    evaluate.add_argument("predictions", type=Path, nargs="+", metavar="PREDICTIONS", help="a folder for each method")
    evaluate.add_argument("-o", dest="output", type=Path, required=True, metavar="OUT", help="a folder for the results")
    evaluate.add_argument("--tolerance-mm", type=float, default=2.0, help="of the surface Dice (default: %(default)s)")
    evaluate.add_argument("--organs", nargs="+", default=[], metavar="LABEL", help="score only these")
    evaluate.add_argument("--no-report", action="store_true", help="write only the tables")

    report = add_command(commands, "report", _report)
    report.add_argument("folder", type=Path, metavar="FOLDER", help="predictions, or the results of evaluate")
    report.add_argument("-o", dest="output", type=Path, metavar="FILE.html", help="default: FOLDER/report.html")
    for command in (evaluate, report):
        command.add_argument("--scans", type=Path, help="the scans to show, if the predictions' records do not say")
        add_all_slices_option(command)
        add_series_option(command)
        add_overwrite_option(command)


def _evaluate(args: Namespace) -> None:
    """Score predictions against labels, test the differences between methods, and write a report."""
    from nnunet_fbp.evaluation.report.file import report_output
    from nnunet_fbp.evaluation.scoring import evaluate, table_outputs
    from nnunet_fbp.scans.outputs import check_outputs

    outputs = table_outputs(args.output, args.labels, args.predictions)
    check_outputs(outputs if args.no_report else [*outputs, report_output(args.output)], overwrite=args.overwrite)
    result = evaluate(args.labels, *args.predictions, tolerance_mm=args.tolerance_mm, organs=args.organs)
    result.save(args.output)
    print(*result.describe(), sep="\n")
    if not args.no_report:
        from nnunet_fbp.evaluation.report.page import report

        print(f"Report: {report(args.output, **_report_options(args))}")
    args.failures |= result.failures


def _report(args: Namespace) -> None:
    """Show a prediction run or an evaluation in one HTML file, with the scans that need a look first."""
    from nnunet_fbp.evaluation.report.page import report

    print(report(args.folder, args.output, **_report_options(args)))


def _report_options(args: Namespace) -> dict[str, Any]:
    return {key: getattr(args, key) for key in ("scans", "series", "all_slices", "overwrite")}
