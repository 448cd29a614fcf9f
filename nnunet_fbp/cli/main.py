"""nnunet-fbp: every command under one name."""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from nnunet_fbp import __version__
from nnunet_fbp.cli import anatomy, evaluation, kernels, predict
from nnunet_fbp.cli.common import MODEL_HELP, WHOLE_MODEL_HELP, add_command, add_series_option, run


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command."""
    parser = ArgumentParser("nnunet-fbp", description="Run nnU-Net on another site's CT.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    predict.add_arguments(commands.add_parser("predict", help=predict.DESCRIPTION, description=predict.DESCRIPTION))
    demo = add_command(commands, "demo", _demo)
    demo.add_argument("output", type=Path, metavar="OUT", help="a new folder")
    demo.add_argument("--epochs", type=int, default=10, help="of 50 steps each (default: %(default)s)")
    kernels.add_commands(commands)
    anatomy.add_commands(commands)
    evaluation.add_commands(commands)
    add = (distill := add_command(commands, "distill", _distill)).add_argument
    add("-m", dest="model", required=True, help=f"the teacher: {WHOLE_MODEL_HELP}")
    add("scans", type=Path, metavar="SCANS", help="a folder of your site's scans, without labels")
    add("-o", dest="output", type=Path, required=True, metavar="STUDENT", help="a new folder")
    add("--minutes", type=float, required=True, metavar="N", help="for training; the teacher's time comes on top")
    add("--organs", nargs="+", default=[], metavar="LABEL", help="teach only these")
    add("--spacing", dest="spacing_mm", type=float, metavar="MM", help="the student's (default: 3, or its start's)")
    add("-device", choices=("cpu", "cuda", "mps"), help="default: a CUDA GPU if there is one")
    add_series_option(distill)
    export = add_command(commands, "export", _export)
    export.add_argument("-m", dest="model", required=True, help=MODEL_HELP)
    export.add_argument("-o", dest="output", type=Path, required=True, metavar="FOLDER", help="a new folder")
    return run(parser, arguments)


def _demo(args: Namespace) -> None:
    """Simulate two sites, train on one and predict the other."""
    from nnunet_fbp.workflows.demo import run_demo

    result = run_demo(args.output, args.epochs)
    columns = list(result.dice.values())
    print(f"{'Dice (simulated)':18}", *(f"{way:>16}" for way in result.dice))
    for organ in columns[0]:
        print(f"{organ:18}", *(f"{column[organ]:16.3f}" for column in columns))
    print(f"{'mean':18}", *(f"{sum(column.values()) / len(column):16.3f}" for column in columns))
    print(f"Overlay: {result.picture}")


def _distill(args: Namespace) -> None:
    """Train a small, fast model on a slow one's labels for your scans. The same command resumes."""
    from nnunet_fbp.workflows.distill import distill

    options = {key: getattr(args, key) for key in ("minutes", "organs", "spacing_mm", "series", "device", "failures")}
    print(*distill(args.model, args.scans, args.output, **options).describe(), sep="\n")


def _export(args: Namespace) -> None:
    """Turn one of this plugin's models into one that plain nnU-Net runs."""
    from nnunet_fbp.model.folder import Model
    from nnunet_fbp.workflows.export import LOST, export_model

    model = Model.open(args.model)
    export_model(model, args.output)
    folds = " ".join(fold.name for fold in model.folds)
    print(f"Run it with nnUNetv2_predict_from_modelfolder -m FOLDER -f {folds}.")
    print("Without the plugin, it loses:", *LOST, sep="\n- ")
