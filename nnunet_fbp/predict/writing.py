"""A prediction's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from nnunet_fbp._support.batch import Failure, attempt
from nnunet_fbp._support.files import write_json
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.predict.pipeline import Prediction, timing
from nnunet_fbp.predict.record import Origin, Record
from nnunet_fbp.predict.writers import Labelled, Writer
from nnunet_fbp.preprocessing.properties import write_probabilities
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.outputs import record_path, stamp_of
from nnunet_fbp.scans.segments import Segment
from nnunet_fbp.scans.volumes import stem_of, write_volume


@dataclass(frozen=True)
class ResultFiles:
    """The files of one case's prediction, with the path of each optional writer and the organs that they write."""

    labels: Path
    record: Path
    probabilities: Path | None = None
    extras: tuple[tuple[Writer, Path], ...] = ()
    segments: tuple[Segment, ...] = ()

    @classmethod
    def of(
        cls,
        case: Case,
        labels: Path,
        *,
        probabilities: bool = False,
        writers: Sequence[Writer] = (),
        segments: Sequence[Segment] = (),
    ) -> ResultFiles:
        """Name a case's files after its label map."""
        folder, name = labels.parent, stem_of(labels)
        extras = tuple((own, folder / (name + own.ending)) for own in writers if case.is_dicom or not own.needs_dicom)
        return cls(
            labels,
            record_path(folder, name),
            folder / f"{name}.npz" if probabilities else None,
            extras,
            tuple(segments),
        )

    @property
    def paths(self) -> list[Path]:
        """All files, with the .pkl that nnU-Net expects beside probabilities."""
        ensembling = [self.probabilities, self.probabilities.with_suffix(".pkl")] if self.probabilities else []
        extras = [file for writer, path in self.extras for file in writer.files(path, self.segments)]
        return [self.labels, self.record, *ensembling, *extras]


def write_prediction(
    prediction: Prediction, configuration: Configuration, case: Case, files: ResultFiles, origin: Origin
) -> Record:
    """Write a case's files, and return its record. That is written last, and so vouches for the others."""
    record: Record = {**prediction.record, **origin}
    result = Labelled(case, prediction.labels, files.segments, stamp_of("predict", case.place), prediction.nifti_header)
    with timing(record["seconds"], "write"):
        files.record.unlink(missing_ok=True)
        write_volume(result.labels, files.labels, result.nifti_header, result.stamp)
        if files.probabilities and prediction.probabilities is not None:
            write_probabilities(prediction.probabilities, prediction.geometry, configuration, files.probabilities)
        for writer, path in files.extras:
            for stale in writer.files(path, files.segments):
                stale.unlink(missing_ok=True)
            if isinstance(outcome := attempt(partial(writer.write, result, path)), Failure):  # The labels are sound.
                fault = f"{path.name} could not be written: {outcome.message}"
                record["unwritten"] = f"{record.get('unwritten', '')} {fault}".strip()
    write_json(record, files.record)
    return record
