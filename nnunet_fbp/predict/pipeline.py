"""The one way from a scan to its labels. The command, Python, a cluster and the trainer's validation all take it."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from nnunet_fbp._support.floats import Floats
from nnunet_fbp.adaptation.decision import Adaptation
from nnunet_fbp.adaptation.measuring import measure_scan
from nnunet_fbp.adaptation.profile import Measurement
from nnunet_fbp.predict.checks.verdict import judge
from nnunet_fbp.predict.coarse import coarse_pass
from nnunet_fbp.predict.inputs import InputScan, LoadedModel, LoadedNetwork
from nnunet_fbp.predict.labelling import Labelling
from nnunet_fbp.predict.measurements import Densities, measure_organs
from nnunet_fbp.predict.orientation.search import orient
from nnunet_fbp.predict.prior import apply_prior
from nnunet_fbp.predict.quality import assess_organs
from nnunet_fbp.predict.record import Record, assemble_record
from nnunet_fbp.predict.scores.compression import Compression
from nnunet_fbp.predict.scores.export import export_labels, export_probabilities
from nnunet_fbp.predict.segment import segment
from nnunet_fbp.predict.survey import Placement, Survey, place_model, plan_crop, survey_scan
from nnunet_fbp.preprocessing.geometry import Geometry


@dataclass(frozen=True)
class Prediction:
    """Labels on the scan's grid. `probabilities` is (class, z, y, x), if it was asked for."""

    labels: Any  # a SimpleITK image, until `Predictor.run` gives it the kind of its scan
    record: Record
    geometry: Geometry
    probabilities: Floats | None = None
    nifti_header: object = None

    @property
    def verdict(self) -> str:
        """Either "ok", or "check" if a person should look at the result."""
        return self.record["verdict"]

    @property
    def reasons(self) -> list[str]:
        """Why the verdict is "check", in plain words."""
        return self.record["reasons"]


def run_pipeline(read: Callable[[], InputScan], load: Callable[[], LoadedModel]) -> Prediction:
    """Label one scan. `writing.write_prediction` then turns the result into files.

    Args:
        read: Gives the scan.
        load: Gives the model, which may still be loading while the scan is read.
    """
    seconds: dict[str, float] = {}
    with timing(seconds, "read"):
        scan = read()
    model, remarks, header = load(), scan.remarks, scan.nifti_header
    settings, configuration = model.settings, model.configuration

    # Of these two stages, the first step depends on the scan alone, and the second is done once for the model.
    def survey_and_place(scan: InputScan) -> tuple[Survey, Placement]:
        with timing(seconds, "survey"):
            survey = survey_scan(scan, configuration.ct_channels[0], may_turn=settings.turn)
            return survey, place_model(survey, model)

    with ThreadPoolExecutor(1) as beside:  # Most of the survey can use only one core.
        surveyed = beside.submit(survey_and_place, scan)
        with timing(seconds, "adapt"):
            kernels = {n: measure_scan(scan.channels[n]) for n in configuration.ct_channels if model.target}
            scan, adaptations, densities = _adapt(scan, kernels, model)

        with timing(seconds, "resample"):
            ready = [scan.preprocess(model.networks[0].configuration)]
    survey, placement = surveyed.result()
    as_stated, (labels, voxels) = ready[0][1], survey.stated.blank(Compression(model.labels).dtype)
    if survey.is_turned:
        scan, ready = scan.on_grid(survey.grid), []
    with timing(seconds, "segment"):
        coarse = coarse_pass(scan, survey, model)

    def label_with(network: LoadedNetwork) -> tuple[Labelling, Floats | None]:
        """These stages are done once for each network, whose labels are merged into `voxels`."""
        with timing(seconds, "resample"):
            data, geometry = ready.pop() if ready else scan.preprocess(network.configuration)
        with timing(seconds, "orient"):
            data, geometry, orientation = orient(scan, data, geometry, survey, placement, network, model)
        with timing(seconds, "segment"):
            crop = plan_crop(network, survey, placement, coarse.labels if coarse else None, model)
            found = segment(data, geometry, crop, network, model)
        del data
        with timing(seconds, "prior"):
            reviewed = apply_prior(found.scores, geometry, placement.prior if settings.prior else None, survey.position)
        with timing(seconds, "export"):
            export_labels(found.scores, reviewed.labels, geometry, network.organs, voxels)
            probabilities = export_probabilities(found.scores, geometry) if settings.save_probabilities else None
        with timing(seconds, "check"):
            organs = assess_organs(reviewed, found, geometry, network)
        return Labelling(organs, found.searched, reviewed.review, orientation, found.tiles, found.engine), probabilities

    results = list(map(label_with, model.networks))
    labelling = reduce(Labelling.merged, [own for own, _ in results])
    labelling = replace(labelling, tiles=labelling.tiles + coarse.tiles) if coarse else labelling
    with timing(seconds, "measure"):
        measurements = measure_organs(labels, settings.organs, densities)
    with timing(seconds, "check"):
        verdict = judge(remarks, survey, placement, labelling, measurements, model)

    record = assemble_record(model, remarks, survey, placement, adaptations, labelling, verdict, seconds)
    return Prediction(labels, record, as_stated, results[0][1], header)


@contextmanager
def timing(seconds: dict[str, float], stage: str) -> Iterator[None]:
    """Add the time of a block to a stage's."""
    start = time.perf_counter()
    yield
    seconds[stage] = round(seconds.get(stage, 0) + time.perf_counter() - start, 3)


def _adapt(
    scan: InputScan, kernels: dict[int, Measurement], model: LoadedModel
) -> tuple[InputScan, list[Adaptation], Densities | None]:
    """Take each channel that was measured to the model's target. The first CT channel is kept for densitometry."""
    found = {number: model.target.fit(kernel) for number, kernel in kernels.items() if model.target}
    channels = [found[n].apply(image) if n in found else image for n, image in enumerate(scan.channels)]
    first = model.configuration.ct_channels[0]
    densities = Densities(scan.channels[first], found.get(first), channels[first]) if scan.has_voxels else None
    return replace(scan, channels=channels), list(found.values()), densities
