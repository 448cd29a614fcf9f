"""nnunet-fbp atlas, localizer and locate."""

import json
from argparse import ArgumentParser, Namespace, _SubParsersAction
from pathlib import Path

from nnunet_fbp.cli.common import MODEL_HELP, SCANS_HELP, add_command, add_overwrite_option, add_series_option, claim

_DATASET_HELP = "an nnU-Net dataset: its folder, number or name"


def add_commands(commands: _SubParsersAction[ArgumentParser]) -> None:
    """Add the commands."""
    atlas = commands.add_parser("atlas", help="Build an atlas, or clear label maps of strays.").add_subparsers(
        required=True
    )
    build = add_command(atlas, "build", _build)
    build.add_argument("dataset", metavar="DATASET", help=_DATASET_HELP)
    build.add_argument("-o", dest="output", type=Path, required=True, metavar="ATLAS.npz")
    build.add_argument("--plot", type=Path, metavar="FILE", help="draw the atlas")

    apply = add_command(atlas, "apply", _apply)
    apply.add_argument("scans", type=Path, metavar="SCANS", help=SCANS_HELP)
    apply.add_argument(
        "labels", type=Path, metavar="LABELS", help="a label map, or a folder of them named as the scans"
    )
    source = apply.add_mutually_exclusive_group(required=True)
    source.add_argument("--atlas", type=Path, metavar="FILE")
    source.add_argument("-m", dest="model", help=MODEL_HELP)
    apply.add_argument(
        "-o", dest="output", type=Path, required=True, metavar="OUT", help="a folder, or for one scan a file"
    )

    localizer = commands.add_parser("localizer", help="Train a localizer.").add_subparsers(required=True)
    train = add_command(localizer, "train", _train)
    train.add_argument("data", metavar="DATA", help=f"{_DATASET_HELP}; or a folder of scans with box files")
    train.add_argument("-o", dest="output", type=Path, metavar="FILE.safetensors")
    train.add_argument("-m", dest="model", type=Path, help="a model folder to store the localizer in")
    train.add_argument("--validation", metavar="DATA", help="scans to report on, or 'none' (default: every fifth)")
    train.add_argument("--steps", type=int, default=6000, help="default: %(default)s")
    train.add_argument("--batch-size", type=int, default=2, help="default: %(default)s")
    train.add_argument("--augmentation", choices=("strong", "paper", "none"), default="strong")
    train.add_argument("--design", default="{}", help="'paper', or JSON such as '{\"backbone\": \"resnet34\"}'")
    train.add_argument("--seed", type=int, default=0)
    train.add_argument("-device", choices=("cpu", "cuda", "mps"), help="default: a GPU if there is one")

    locate = add_command(commands, "locate", _locate)
    locate.add_argument("scan", type=Path, metavar="SCAN", help="a scan's file or DICOM folder")
    locate.add_argument("--model", type=Path, metavar="FILE", help="a localizer (default: the shipped one)")
    locate.add_argument("--json", action="store_true", help="print a box file")
    locate.add_argument("--crop", type=Path, metavar="OUT", help="write each organ's crop into this folder")
    locate.add_argument("--plot", type=Path, metavar="FILE", help="draw the boxes")
    for command in (apply, locate):
        add_series_option(command)
    for command in (build, apply, train, locate):
        add_overwrite_option(command)


def _build(args: Namespace) -> None:
    """Learn where each label of a dataset can be."""
    from nnunet_fbp._support.files import write_bytes
    from nnunet_fbp.model.dataset import Dataset
    from nnunet_fbp.workflows.atlas import atlas_of_dataset

    dataset = Dataset.open(args.dataset)
    stamp = claim(args, "atlas build", [dataset.folder], args.output, args.plot, inputs=dataset.paths)
    atlas = atlas_of_dataset(dataset)
    write_bytes(atlas.to_bytes(stamp), args.output)
    print(f"{args.output}: an atlas of {atlas.scans} scans.")
    print("Fixed place:", ", ".join(organ.name for organ in atlas.organs) or "none")
    print("No limit:", ", ".join(atlas.unlimited) or "none")
    if args.plot:
        from nnunet_fbp.evaluation.pictures import draw_atlas

        draw_atlas(atlas, args.plot, stamp)


def _apply(args: Namespace) -> None:
    """Remove strays from finished label maps and put swapped sides right. Prints what changed, as JSON."""
    from atlas import Atlas
    from nnunet_fbp.model.folder import Model
    from nnunet_fbp.workflows.atlas import apply_atlas

    atlases = [Atlas.load(args.atlas)] if args.atlas else Model.open(args.model).atlases
    options = {"series": args.series, "overwrite": args.overwrite}
    print(json.dumps(apply_atlas(args.scans, args.labels, atlases, args.output, args.failures, **options), indent=2))


def _train(args: Namespace) -> None:
    """Learn organ boxes from masks or box files. The same command resumes an interrupted run."""
    from localizer import Design
    from localizer.training import Recipe
    from nnunet_fbp._support.files import parse_json, validate
    from nnunet_fbp.workflows.localizer import train_localizer

    design = (
        Design.paper() if args.design == "paper" else validate(Design, parse_json(args.design, "--design"), "--design")
    )
    recipe = Recipe(steps=args.steps, batch_size=args.batch_size, augmentation=args.augmentation, seed=args.seed)
    stamp = claim(args, "localizer train", [args.data], args.output)
    places = args.output, args.model
    localizer = train_localizer(args.data, design, recipe, *places, args.validation, args.device, stamp)
    print(f"{args.output or args.model}: a localizer for {', '.join(localizer.organs)}.")


def _locate(args: Namespace) -> None:
    """Print the box of each organ in view, in LPS millimetres."""
    from nnunet_fbp.workflows.locate import locate_file

    stamp = claim(args, "locate", [args.scan], args.plot)
    scan, boxes = locate_file(args.scan, args.model, args.crop, args.series, overwrite=args.overwrite)
    if args.json:
        print(json.dumps({name: box.as_json() for name, box in boxes.items()}, indent=2))
    else:
        print(f"{'organ':20}", *(f"{axis + ' (mm)':>17}" for axis in "xyz"), "confidence")
        for name, box in boxes.items():
            extents = (f"{low:7.0f} to {high:6.0f}" for low, high in box.corners_mm.T)
            print(f"{name:20}", *extents, f"{box.confidence:10.2f}")
    if args.plot:
        from nnunet_fbp.evaluation.pictures import draw_boxes

        draw_boxes(scan, boxes, args.plot, stamp)
