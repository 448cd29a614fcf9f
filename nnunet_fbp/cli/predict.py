"""nnUNetv2_predict_fbp."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from nnunet_fbp.cli.common import MODEL_HELP, REFERENCE_HELP, SCANS_HELP, add_filter_option, add_series_option, run
from nnunet_fbp.errors import FBPError


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = ArgumentParser("nnUNetv2_predict_fbp", description="Label CT scans with any nnU-Net v2 model.")
    parser.set_defaults(command=_predict)
    add = parser.add_argument
    add("-i", type=Path, required=True, metavar="IN", help=SCANS_HELP)
    add("-o", type=Path, required=True, metavar="OUT", help="the folder for labels, records and summary.csv")

    group = parser.add_argument_group("model")
    add = group.add_mutually_exclusive_group(required=True).add_argument
    add("-m", metavar="MODEL", help=MODEL_HELP)
    add("-d", metavar="DATASET", help="a dataset's number or name in nnUNet_results")
    add = group.add_argument
    add("-c", default="3d_fullres", metavar="CONFIGURATION", help="default: %(default)s")
    add("-tr", metavar="TRAINER", help="default: nnUNetTrainer, or the only one trained")
    add("-p", metavar="PLANS", help="default: nnUNetPlans, or the only ones trained")
    add("-f", nargs="+", metavar="FOLD", help="default: every trained fold")
    add("-chk", default="checkpoint_final.pth", metavar="FILE", help="default: %(default)s")
    add(
        "--model-orientation",
        metavar="CODE",
        help="how a stock model's training scans were stored, such as LPS",
    )
    add("-prev_stage_predictions", type=Path, metavar="FOLDER", help="for a cascade")

    add = (group := parser.add_argument_group("adaptation")).add_argument
    add("--adapt", action="store_true", help="filter each scan toward the model's kernel")
    add("--reference", metavar="REF", help=f"for a stock model: {REFERENCE_HELP}")
    add_filter_option(group)

    add = parser.add_argument_group("prior and crop").add_argument
    add("--atlas", type=Path, metavar="FILE", help="an atlas, in place of the model's own")
    add("--no-prior", action="store_true", help="keep strays")
    add(
        "--localizer",
        type=Path,
        metavar="FILE",
        help="a localizer, in place of the model's own or the shipped one",
    )
    add(
        "--box",
        nargs=2,
        action="append",
        default=[],
        metavar=("LABEL", "BOX"),
        help="the localizer's box for a label",
    )
    add("--no-crop", action="store_true", help="run the network everywhere, on air too")
    add("--organs", nargs="+", default=[], metavar="LABEL", help="segment only these")

    group = parser.add_argument_group("network")
    add = group.add_mutually_exclusive_group().add_argument
    add("--tta", action="store_const", const=True, help="average over the mirrorings that the model allows")
    add(
        "--disable_tta",
        dest="tta",
        action="store_const",
        const=False,
        help="the default, except with --exact",
    )
    add = group.add_argument
    add("--exact", action="store_true", help="nnU-Net's tiles, precision and mirroring, with no crop or prior")
    add(
        "-step_size",
        type=float,
        help="between tiles, as a share of their size (default: 0.75; nnU-Net's 0.5 for its own networks)",
    )
    add("-device", choices=("cpu", "cuda", "mps"), help="default: a CUDA GPU if there is one")

    add = (group := parser.add_argument_group("batches")).add_argument
    add_series_option(group)
    add("--dicom-seg", action="store_true", help="also write a DICOM-SEG for each DICOM series")
    add("--save_probabilities", action="store_true", help="also write the files that nnUNetv2_ensemble takes")
    add("--report", action="store_true", help="also write report.html, which shows every scan")
    add("--dry-run", action="store_true", help="list the cases, kernel groups and refusals, and stop")
    add("--continue_prediction", action="store_true", help="do only what is missing")
    add("-num_parts", type=int, default=1, help="split the cases between this many runs")
    add("-part_id", type=int, default=0, help="this run's part, from 0")
    add("--scheduler", metavar="ADDRESS", help="spread the cases over a Dask cluster")
    add("--disable_progress_bar", action="store_true")
    add("--verbose", action="store_true", help="show the traceback of each failure")

    add = parser.add_argument_group("accepted as in nnUNetv2_predict, but not needed").add_argument
    add("-npp", type=int)
    add("-nps", type=int)
    add("--not_on_device", action="store_true")
    return run(parser, arguments)


def _predict(args: Namespace) -> None:
    from nnunet_fbp.batch import Failures
    from nnunet_fbp.predict.folder import Job, describe_folder, predict_folder
    from nnunet_fbp.predict.predictor import Predictor
    from nnunet_fbp.roots import results_folder
    from nnunet_fbp.scans.volumes import ending_of

    if ending_of(args.o):
        raise FBPError(f"-o takes a folder, and {args.o} is the name of a file.")
    predictor = Predictor(
        args.m or results_folder(args.d, args.c, args.tr, args.p),
        folds=args.f,
        checkpoint=args.chk,
        adapt=args.adapt,
        reference=args.reference,
        gaussian=args.filter == "gaussian",
        model_orientation=args.model_orientation,
        prior=not args.no_prior,
        atlas=args.atlas,
        crop=not args.no_crop,
        localizer=args.localizer,
        boxes=dict(args.box),
        organs=tuple(args.organs),
        tta=args.tta,
        exact=args.exact,
        step_size=args.step_size,
        device=args.device,
        save_probabilities=args.save_probabilities,
        show_progress=not args.disable_progress_bar,
    )
    job = Job(
        scans=args.i.absolute(),
        output=args.o.absolute(),
        series=tuple(args.series),
        previous_stage=args.prev_stage_predictions and args.prev_stage_predictions.absolute(),
        resume=args.continue_prediction,
        parts=args.num_parts,
        part=args.part_id,
        dicom_seg=args.dicom_seg,
        scheduler=args.scheduler,
    )
    failures = Failures()
    if args.dry_run:
        print(*describe_folder(predictor, job, failures), sep="\n")
    else:
        outcomes = predict_folder(predictor, job, failures)
        print(f"{len(outcomes) - len(failures)} of {len(outcomes)} scans are labelled in {args.o}.")
        if args.report and len(outcomes) > len(failures):
            from nnunet_fbp.evaluation.report import report

            print(f"Report: {report(args.o)}")
    failures.check()
