"""A prediction's files."""

from functools import partial
from pathlib import Path

from nnunet_fbp._support.batch import Failure, attempt
from nnunet_fbp._support.files import write_json
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.predict.pipeline import Prediction, timing
from nnunet_fbp.predict.record import Origin, Record
from nnunet_fbp.preprocessing.properties import write_probabilities
from nnunet_fbp.scans.archives import on_disk
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.outputs import ResultFiles, stamp_of
from nnunet_fbp.scans.volumes import write_volume


def write_prediction(
    prediction: Prediction, configuration: Configuration, case: Case, files: ResultFiles, origin: Origin
) -> Record:
    """Write a case's files, and return its record. That is written last, and so vouches for the others."""
    record: Record = {**prediction.record, **origin}
    with timing(record["seconds"], "write"):
        files.record.unlink(missing_ok=True)
        write_volume(prediction.labels, files.labels, prediction.nifti_header, stamp_of("predict", case.place))
        if files.probabilities and prediction.probabilities is not None:
            write_probabilities(prediction.probabilities, prediction.geometry, configuration, files.probabilities)
        if files.dicom_seg:
            files.dicom_seg.unlink(missing_ok=True)
            outcome = attempt(partial(_write_dicom_seg, prediction, configuration, case, files.dicom_seg))
            if isinstance(outcome, Failure):  # The labels are sound all the same.
                record["unwritten"] = f"{files.dicom_seg.name} could not be written: {outcome.message}"
    write_json(record, files.record)
    return record


def _write_dicom_seg(prediction: Prediction, configuration: Configuration, case: Case, path: Path) -> None:
    from nnunet_fbp.scans.dicom.segmentation import write_dicom_seg

    with on_disk(case.sources[0]) as series:
        write_dicom_seg(prediction.labels, configuration.labels.by_name, series, path)
