"""The one way from a scan to its labels. The command, Python, a cluster and the trainer's validation all take it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import SimpleITK as sitk

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.adaptation.decision import Adaptation, decide
from nnunet_fbp.adaptation.measuring import measure
from nnunet_fbp.adaptation.profile import Measurement
from nnunet_fbp.predict.inputs import InputScan, LoadedModel
from nnunet_fbp.predict.prior import apply_prior
from nnunet_fbp.predict.record import Record, assemble_record
from nnunet_fbp.predict.scores.export import export_labels, export_probabilities, organ_volumes_ml
from nnunet_fbp.predict.segment import segment
from nnunet_fbp.predict.survey import Placement, place_model, survey_scan
from nnunet_fbp.preprocessing.geometry import Geometry


@dataclass(frozen=True)
class Prediction:
    """Labels on the scan's grid. `probabilities` is (class, z, y, x), if it was asked for."""

    labels: sitk.Image
    record: Record
    geometry: Geometry
    probabilities: Floats | None = None
    nifti_header: object = None


def run_pipeline(read: Callable[[], InputScan], load: Callable[[], LoadedModel]) -> Prediction:
    """Label one scan. `writing.write_prediction` then turns the result into files.

    Args:
        read: Gives the scan. Nothing else holds it then, so its memory is free before the network runs.
        load: Gives the model, which may still be loading while the scan is read.
    """
    seconds: dict[str, float] = {}
    with timing(seconds, "read"):
        scan = read()
    model, notes, header = load(), scan.notes, scan.nifti_header
    settings, configuration = model.settings, model.configuration

    # Of these two stages, the first step depends on the scan alone, and the second is done once for the model.
    def survey(scan: InputScan) -> Placement:
        with timing(seconds, "survey"):
            return place_model(survey_scan(scan, configuration.ct_channels[0]), model)

    with ThreadPoolExecutor(1) as beside:  # Most of the survey can use only one core.
        surveyed = beside.submit(survey, scan)
        with timing(seconds, "adapt"):
            kernels = {n: measure(scan.channels[n]) for n in configuration.ct_channels if settings.adapt}
            scan, adaptations = _adapt(scan, kernels, model)

        # These stages are done once for each network.
        with timing(seconds, "resample"):
            data, geometry = scan.preprocess(configuration)
    placement = surveyed.result()
    del scan
    with timing(seconds, "segment"):
        segmentation = segment(data, geometry, placement.crop, model)
    del data
    with timing(seconds, "prior"):
        reviewed = apply_prior(segmentation.scores, geometry, placement.prior if settings.prior else None)
    with timing(seconds, "export"):
        labels = export_labels(segmentation.scores, reviewed.labels, geometry, settings.organs)
        probabilities = export_probabilities(segmentation.scores, geometry) if settings.save_probabilities else None
        volumes_ml = organ_volumes_ml(labels, settings.organs)

    stages = notes, placement, adaptations, segmentation, reviewed, volumes_ml
    return Prediction(labels, assemble_record(model, geometry.grid, *stages, seconds), geometry, probabilities, header)


@contextmanager
def timing(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Note the time of a block as a stage's."""
    start = time.perf_counter()
    yield
    seconds[stage] = round(time.perf_counter() - start, 3)


def _adapt(scan: InputScan, kernels: dict[int, Measurement], model: LoadedModel) -> tuple[InputScan, list[Adaptation]]:
    """Filter each channel whose kernel was measured toward the model's reference."""
    reference, gaussian = model.reference, model.settings.gaussian
    found = {number: decide(kernel, reference, gaussian=gaussian) for number, kernel in kernels.items() if reference}
    channels = [found[n].apply(image) if n in found else image for n, image in enumerate(scan.channels)]
    return replace(scan, channels=channels), list(found.values())
