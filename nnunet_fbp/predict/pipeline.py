"""From the network's input to labels: survey, segment, prior and export."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray

from atlas import Atlas, Body, Prior, Review
from nnunet_fbp.errors import FBPError
from nnunet_fbp.predict.boxes import whole
from nnunet_fbp.predict.coding import Coding
from nnunet_fbp.predict.configuration import Configuration
from nnunet_fbp.predict.ensemble import Ensemble
from nnunet_fbp.predict.export import export_labels, export_probabilities, label_counts
from nnunet_fbp.predict.frame import Frame
from nnunet_fbp.predict.locating import Locate
from nnunet_fbp.predict.record import Record, box_entry, prior_entry
from nnunet_fbp.predict.regions import Place, Search
from nnunet_fbp.predict.resample import Floats
from nnunet_fbp.predict.scores import Scores
from nnunet_fbp.predict.segment import Segmentation
from nnunet_fbp.predict.settings import Settings
from nnunet_fbp.predict.tiling import FAST_STEP, STOCK_STEP, Lattice
from nnunet_fbp.scans.grid import Grid

_REVIEWS = 3  # A runner-up may be a stray too.


@dataclass(frozen=True)
class Survey:
    """What the later stages need to know of a scan in HU."""

    prior: Prior | None = None
    search: Search | None = None


@dataclass(frozen=True)
class Prediction:
    """Labels on the scan's grid. `probabilities` is (class, z, y, x), if it was asked for."""

    labels: sitk.Image
    record: Record
    frame: Frame
    probabilities: Floats | None = None


@dataclass(frozen=True)
class Pipeline:
    """The stages that prediction and the trainer's validation share."""

    configuration: Configuration
    ensemble: Ensemble
    settings: Settings = field(default_factory=Settings)
    atlases: Sequence[Atlas] = ()
    locate: Locate | None = None

    def survey(self, scan: sitk.Image, grid: Grid, record: Record) -> Survey:
        """Find the body in the `coarse_copy` of a scan on `grid`, place the atlases and choose where to look."""
        settings, organs = self.settings, chosen_organs(self.configuration, self.settings)
        record["prior"] = {
            "applied": False,
            "reason": "the model has no atlas" if settings.prior else "it was turned off",
        }
        if settings.exact:
            record["prior"] = {"applied": False, "reason": "--exact uses none"}
            return Survey()
        body = Body.of(scan)
        prior = Prior.of(body, self.atlases) if self.atlases else None
        if prior and settings.prior:
            record["prior"] = prior_entry(prior)
            record.flags += [f"the prior stepped aside, as {prior.doubt}"] if prior.doubt else []
        record["typical_ml"] = {organ.name: organ.typical_ml for atlas in self.atlases for organ in atlas.organs}
        search = None
        if settings.crop and sitk.GetArrayViewFromImage(body.mask).any():
            boxes = self.locate(scan) if self.locate else {}
            search = Search.plan(organs, body, prior, boxes)
            record["boxes"] = {n: box_entry(b.corners_mm, grid.from_upright, b.confidence) for n, b in boxes.items()}
        return Survey(prior if prior and settings.prior and not prior.doubt else None, search)

    def segment(self, data: Floats, frame: Frame, search: Search | None, record: Record) -> Scores:
        """Return the scores of the tiles that the search calls for."""
        settings, grid = self.settings, frame.upright_grid
        organs = chosen_organs(self.configuration, settings)
        tile_shape = (1, *self.configuration.patch_size)[-3:]
        pending = dict(search.places) if search else {}
        is_placed = self.configuration.normalises_tiles  # Only nnU-Net's own tiles then give nnU-Net's labels.
        step, extent = settings.step_size or (STOCK_STEP if settings.exact or is_placed else FAST_STEP), None
        if search and not (is_placed and step <= STOCK_STEP):
            extent = search.region(np.logical_or.reduce([places[0].mask for places in pending.values()]), grid).extent()
        segmentation = Segmentation(
            data,
            self.ensemble,
            Lattice.around(extent or whole(frame.shape), frame.shape, tile_shape, step),
            Coding(self.configuration.labels, settings.exact),
            show_progress=settings.show_progress,
        )
        searched: dict[str, list[str]] = {name: [] if search else ["the whole scan"] for name in organs}
        if search is None:
            segmentation.cover([((), None)])
        while search and pending:
            sought: dict[Place, list[int]] = defaultdict(list)  # Organs that share a place are sought together.
            for name, (place, *_) in pending.items():
                sought[place] += organs[name]
                searched[name].append(place.name)
            segmentation.cover(
                [(values, search.region(p.mask, grid)) for p, values in sought.items()], search.limit(grid)
            )
            pending = {
                name: rest
                for name, (place, *rest) in pending.items()
                if sum(segmentation.voxels[value] for value in organs[name]) * grid.voxel_ml < place.least_ml
            }
        record["regions"] = {name: "; not found, so ".join(names) for name, names in searched.items()}
        record["engine"] = self.ensemble.engines[0].name
        record["tiles"] = {
            "computed": len(segmentation.done),
            "by_growth": segmentation.grown,
            "without_crop": len(Lattice.around(whole(frame.shape), frame.shape, tile_shape, step)),
            "step_size": step,
        }
        return segmentation.scores

    def finish(self, scores: Scores, frame: Frame, prior: Prior | None, record: Record) -> Prediction:
        """Multiply the scores by the prior, and take the labels on the scan's grid."""
        with record.timing("prior"):
            labels = scores.labels()
            if prior:
                review = _apply_prior(prior, scores, labels, frame)
                record["prior"] = prior_entry(prior, review, frame.grid.from_upright)
                record.flags += review.flags
        with record.timing("export"):
            organs = chosen_organs(self.configuration, self.settings)
            chosen = [value for values in organs.values() for value in values]
            image = export_labels(
                scores, labels, frame, chosen if self.settings.organs else scores.coding.labels.values
            )
            record["volumes_ml"] = _volumes_ml(sitk.GetArrayViewFromImage(image), organs, frame.grid.voxel_ml)
            probabilities = export_probabilities(scores, frame) if self.settings.save_probabilities else None
            return Prediction(image, record, frame, probabilities)


def chosen_organs(configuration: Configuration, settings: Settings) -> dict[str, tuple[int, ...]]:
    """Return the label values of the organs that were asked for, or of all."""
    organs = configuration.labels.organs
    if unknown := set(settings.organs) - organs.keys():
        raise FBPError(f"The model has no {', '.join(sorted(unknown))}. Its labels are {', '.join(organs)}.")
    return {name: values for name, values in organs.items() if name in (settings.organs or organs)}


def _apply_prior(prior: Prior, scores: Scores, labels: NDArray[np.integer], frame: Frame) -> Review:
    review, affine, before = Review(), frame.upright_grid.affine, np.empty_like(labels)
    for _ in range(_REVIEWS):
        np.copyto(before, labels)
        prior.review_array(labels, affine, review, lambda piece: scores.confidence(piece.box, piece.mask, piece.value))
        if not scores.revise(before, labels):
            break
    return review


def _volumes_ml(array: NDArray[np.integer], organs: Mapping[str, tuple[int, ...]], voxel_ml: float) -> dict[str, float]:
    counts = label_counts(array)
    return {name: round(float(counts[list(values)].sum() * voxel_ml), 2) for name, values in organs.items()}
