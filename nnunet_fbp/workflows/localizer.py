"""Training a localizer on datasets and folders, into a file or a model folder."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import SimpleITK as sitk

from localizer import Design, Localizer, LocalizerError, OrganBox
from localizer.boxes import boxes_of_labels, read_annotation
from nnunet_fbp._support.batch import progress
from nnunet_fbp._support.cores import cpu_count
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import write_bytes
from nnunet_fbp._support.memory import keep_freed_memory
from nnunet_fbp.model.dataset import Dataset
from nnunet_fbp.model.folder import LOCALIZER_KEY, Model
from nnunet_fbp.model.roots import names_folder
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.volumes import VolumeFile

if TYPE_CHECKING:
    from localizer.training import Recipe

_MOST_LOADERS = 12

BoxedScan = Callable[[], tuple[sitk.Image, Mapping[str, OrganBox | None]]]


def train_localizer(
    data: Path | str,
    design: Design,
    recipe: Recipe,
    output: Path | None = None,
    model: Path | None = None,
    validation: Path | str | None = None,
    device: str | None = None,
    stamp: str = "",
) -> Localizer:
    """Train a localizer into a file, a model folder or both. `validation` is more data, "none", or every fifth scan."""
    from localizer.training import Example, train
    from nnunet_fbp._support import hardware

    if not (place := output or (model and model / "localizer")):
        raise FBPError("Give -o for a file, or -m for a model folder to store the localizer in.")
    opened, chosen = model and Model.open(model), hardware.choose_device(device)

    def read(source: Path | str) -> list[Example]:
        examples = []
        for name, read_scan in progress(boxed_scans(source).items(), "Reading"):
            try:
                examples.append(Example.of(*read_scan(), design))
            except LocalizerError as error:
                raise FBPError(f"{name}: {error}") from None
        return examples

    examples, held_out = read(data), [] if validation in (None, "none") else read(validation or "")
    if validation is None:
        held_out = examples[4::5]
        del examples[4::5]
    checkpoint = place.with_name(f"{place.name}.resume")
    checkpoint.parent.mkdir(parents=True, exist_ok=True)
    keep_freed_memory()
    bf16, loaders = hardware.has_bf16(chosen), 0 if chosen.type == "cpu" else min(cpu_count(), _MOST_LOADERS)
    localizer = train(
        examples,
        design,
        recipe,
        validation=held_out,
        checkpoint=checkpoint,
        device=str(chosen),
        bf16=bf16,
        loaders=loaders,
    )
    if output:
        write_bytes(localizer.to_bytes(stamp), output)
    if opened:
        store_localizer(localizer, opened)
    checkpoint.unlink()
    return localizer


def boxed_scans(source: Path | str) -> dict[str, BoxedScan]:
    """Return a reader for each scan of an nnU-Net dataset, or of a folder of scans with box files.

    A scan's box file is NAME.json beside NAME.nii.gz, or boxes.json beside ct.nii.gz.
    """
    if not names_folder(source) or Path(source, "dataset.json").exists():
        dataset = Dataset.open(source)

        def from_masks(case: Case) -> BoxedScan:
            def read() -> tuple[sitk.Image, dict[str, OrganBox]]:
                scan, labels = dataset.read_ct(case)
                return scan, boxes_of_labels(labels, dataset.labels.organs)

            return read

        return {case.name: from_masks(case) for case in dataset.cases}

    def from_file(case: Case, path: Path) -> BoxedScan:
        return lambda: (case.read()[0].image, read_annotation(path))

    found = {}
    for case in find_cases(source):
        if isinstance(volume := case.sources[0], VolumeFile):
            stem = volume.stem.removesuffix("_0000")
            names = [f"{stem}.json", "boxes.json"] if stem.lower() == "ct" else [f"{stem}.json"]
            if path := next((p for name in names if (p := volume.path.with_name(name)).exists()), None):
                found[case.name] = from_file(case, path)
    if not found:
        raise FBPError(
            f"{source} holds no dataset.json, no NAME.json beside a scan NAME, and no boxes.json beside a scan ct."
        )
    return found


def store_localizer(localizer: Localizer, model: Model) -> None:
    """Put a localizer into a model's checkpoints, where nnU-Net's zip export keeps it."""

    from nnunet_fbp.model.checkpoint import as_attachment, read_checkpoint, write_checkpoint

    for fold in model.folds:
        content = read_checkpoint(fold.path)
        content["init_args"][LOCALIZER_KEY] = as_attachment(localizer.to_bytes())
        write_checkpoint(content, fold.path)
