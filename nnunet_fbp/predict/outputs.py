"""Which files in a folder of results are prediction's own to replace."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import read_json
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.model.parts import WholeModel
from nnunet_fbp.predict.job import Job
from nnunet_fbp.predict.measurements import is_unchanged_table
from nnunet_fbp.predict.record import Record, read_record, records_in
from nnunet_fbp.predict.scores.export import organ_volumes_ml
from nnunet_fbp.predict.summary import MEASUREMENTS, is_summary
from nnunet_fbp.scans.cases import place_of, volume_file
from nnunet_fbp.scans.outputs import Output, holds, stamp_of
from nnunet_fbp.scans.segments import SNAP_HEADER

SNAP_LABELS = "itksnap_labels.txt"
# Text that each of a case's optional files holds, by its ending
_SIGNS = {".npz": "probabilities.npy", ".pkl": "sitk_stuff", ".dcm": "nnunet-fbp"}


def folder_outputs(model: WholeModel, folder: Path, tables: Sequence[Path], jobs: Sequence[Job]) -> Iterator[Output]:
    """Yield the files that the cases of a folder share. `jobs` are the cases that this run will write."""
    if any(folder.resolve() == part.model.folder.resolve() for part in model.parts):
        raise FBPError("The results cannot go into the model's own folder.")
    dataset, plans, names = folder / "dataset.json", folder / "plans.json", {job.name for job in jobs}

    def is_in_results() -> bool:
        return is_summary(folder / "summary.csv") or any(records_in(folder))

    def is_dataset_ours() -> bool:
        if (earlier := read_json(dataset)) == model.dataset:
            return True
        # It names the labels of the cases that stay.
        is_free = earlier["labels"] == model.dataset["labels"] or all(name in names for name, _ in records_in(folder))
        return is_free and is_in_results()

    yield Output(dataset, is_dataset_ours)
    yield Output(plans, lambda: read_json(plans) == model.parts[0].model.plans or is_in_results())
    yield Output.stamped(folder / SNAP_LABELS, SNAP_HEADER)
    yield Output(folder / MEASUREMENTS, lambda: is_unchanged_table(folder / MEASUREMENTS))
    yield from (Output(path, partial(is_summary, path)) for path in tables)


def case_outputs(job: Job) -> Iterator[Output]:
    """Yield a case's files."""
    files, stamp = job.files, stamp_of("predict", job.case.place)
    stamped = Output.volume(files.labels, stamp)

    def own_record() -> Record | None:
        record = read_record(files.record)
        return record if record and place_of(record["source"][0]).resolve() == job.case.place.resolve() else None

    def are_labels_ours() -> bool:
        return stamped.is_ours() or bool((record := own_record()) and _is_as_recorded(files.labels, record))

    def is_extra_ours(path: Path) -> bool:
        return holds(path, _SIGNS[path.suffix]) and (bool(own_record()) or stamped.is_ours())

    yield Output(files.labels, are_labels_ours)
    yield Output(files.record, lambda: bool(own_record()))
    for path in files.paths[2:]:
        yield Output(path, partial(is_extra_ours, path)) if path.suffix in _SIGNS else Output.volume(path, stamp)


def _is_as_recorded(path: Path, record: Record) -> bool:
    """Tell whether a label map of version 0.1, which has no stamp, still has the volumes of its record."""
    if "verdict" in record:
        return False
    organs = Labels.from_dataset(read_json(path.with_name("dataset.json"))).organs
    wanted = {name: organs[name] for name in record["volumes_ml"]}
    return organ_volumes_ml(volume_file(path).read().image, wanted) == record["volumes_ml"]
