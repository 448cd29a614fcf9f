"""nnUNetv2_predict_fbp, which is also nnunet-fbp predict."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from nnunet_fbp.cli.common import (
    SCANS_HELP,
    WHOLE_MODEL_HELP,
    add_all_slices_option,
    add_overwrite_option,
    add_series_option,
    add_target_options,
    add_threads_option,
    run,
    target_options,
)

DESCRIPTION = "Label CT scans with any nnU-Net v2 model."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = ArgumentParser("nnUNetv2_predict_fbp", description=DESCRIPTION)
    add_arguments(parser)
    return run(parser, arguments)


def add_arguments(parser: ArgumentParser) -> None:
    """Make a parser the command's."""
    parser.set_defaults(command=_predict)
    add = parser.add_argument
    add("-i", type=Path, required=True, metavar="IN", help=SCANS_HELP)
    add("-o", type=Path, required=True, metavar="OUT", help="a folder for the results, or for one scan a file")

    group = parser.add_argument_group("model")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("-m", metavar="MODEL", help=WHOLE_MODEL_HELP)
    add("-d", metavar="DATASET", help="a dataset's number or name in nnUNet_results")
    add = group.add_argument
    add("-c", default="3d_fullres", metavar="CONFIGURATION", help="default: %(default)s")
    add("-tr", metavar="TRAINER", help="default: nnUNetTrainer, or the only one trained")
    add("-p", metavar="PLANS", help="default: nnUNetPlans, or the only ones trained")
    add("-f", nargs="+", metavar="FOLD", help="default: every trained fold")
    add("-chk", default="checkpoint_final.pth", metavar="FILE", help="default: %(default)s")
    add("--model-orientation", metavar="CODE", help="how a stock model's training scans were stored, such as LPS")
    add("--default-preprocessing", action="store_true", help="ignore a preprocessor of its own that a model names")
    add("-prev_stage_predictions", dest="previous_stage", type=Path, metavar="FOLDER", help="for a cascade")

    add = (group := parser.add_argument_group("adaptation")).add_argument
    add("--adapt", action="store_true", help="filter each scan toward the model's kernel")
    add_target_options(group)

    add = parser.add_argument_group("prior and crop").add_argument
    add("--atlas", type=Path, metavar="FILE", help="an atlas, in place of the model's own")
    add("--no-prior", dest="prior", action="store_false", help="keep strays")
    add("--localizer", type=Path, metavar="FILE", help="a localizer, in place of the model's own or the shipped one")
    add("--box", nargs=2, action="append", default=[], metavar=("LABEL", "BOX"), help="the localizer's box for a label")
    add("--no-crop", dest="crop", action="store_false", help="run the network everywhere, on air too")
    add("--organs", nargs="+", default=[], metavar="LABEL", help="segment only these")

    group = parser.add_argument_group("network")
    add = group.add_mutually_exclusive_group().add_argument
    add("--tta", action="store_const", const=True, help="average over the mirrorings that the model allows")
    add("--disable_tta", dest="tta", action="store_const", const=False, help="the default, except with --exact")
    add = group.add_argument
    add("--exact", action="store_true", help="nnU-Net's tiles, precision and mirroring, with no crop or prior")
    add(
        "-step_size",
        type=float,
        help="between tiles, as a share of their size (default: 0.75; 0.5 for stock models of lesions and the like)",
    )
    add("-device", choices=("cpu", "cuda", "mps"), help="default: a CUDA GPU if there is one")

    add = (group := parser.add_argument_group("more outputs")).add_argument
    add("--report", action="store_true", help="report.html, to review the scans in")
    add_all_slices_option(group)
    add("--dicom-seg", action="store_true", help="CASE.seg.dcm, a DICOM-SEG for each DICOM series")
    add("--rtstruct", action="store_true", help="CASE.rtstruct.dcm, an RT Structure Set for each DICOM series")
    add("--slicer", action="store_true", help="CASE.seg.nrrd, which 3D Slicer opens with names and colours")
    add("--masks", action="store_true", help="CASE/ORGAN.nii.gz, a mask for each organ")
    add("--codes", type=Path, metavar="FILE", help="codes and colours for the labels, as JSON")
    add("--save_probabilities", action="store_true", help="the files that nnUNetv2_ensemble takes")

    add = (group := parser.add_argument_group("batches")).add_argument
    add_series_option(group)
    add_overwrite_option(group)
    add_threads_option(group)
    add("--dry-run", action="store_true", help="list the cases, kernel groups and refusals, and stop")
    add("--continue_prediction", dest="resume", action="store_true", help="do only what is missing")
    add("-num_parts", dest="parts", type=int, default=1, help="split the cases between this many runs")
    add("-part_id", dest="part", type=int, default=0, help="this run's part, from 0")
    add("--scheduler", metavar="ADDRESS", help="spread the cases over a Dask cluster")
    add("--disable_progress_bar", dest="show_progress", action="store_false")
    add("--verbose", action="store_true", help="show the traceback of each failure")

    add = parser.add_argument_group("accepted as in nnUNetv2_predict, but not needed").add_argument
    add("-npp", type=int)
    add("-nps", type=int)
    add("--not_on_device", action="store_true")


def _predict(args: Namespace) -> None:
    from nnunet_fbp.evaluation.report.file import report_output
    from nnunet_fbp.model.roots import results_folder
    from nnunet_fbp.predict.folder import predict_folder
    from nnunet_fbp.predict.predictor import Predictor
    from nnunet_fbp.predict.settings import Options
    from nnunet_fbp.predict.writers import WRITERS
    from nnunet_fbp.scans.outputs import check_outputs

    given: dict[str, Any] = vars(args) | target_options(args) | {"boxes": dict(args.box)}
    model = args.m or results_folder(args.d, args.c, args.tr, args.p)
    predictor = Predictor(model, folds=args.f, checkpoint=args.chk, **{key: given[key] for key in vars(Options())})
    batch = (
        "series",
        "previous_stage",
        "resume",
        "parts",
        "part",
        *WRITERS,
        "codes",
        "scheduler",
        "dry_run",
        "overwrite",
    )
    if args.report:
        check_outputs([report_output(args.o)], overwrite=args.overwrite)
    result = predict_folder(predictor, args.i, args.o, **{key: given[key] for key in batch})
    args.failures |= result.failures | result.unwritten
    done = f"{len(result.records)} of {len(result.records) + len(result.failures)} scans are labelled in {args.o}."
    print(*result.plan or [done, *result.describe()], sep="\n")
    if args.report and result.records:
        from nnunet_fbp.evaluation.report.page import report

        print(f"Report: {report(args.o, all_slices=args.all_slices, overwrite=args.overwrite)}")
