"""The options of prediction as users give them, and the plain settings that they come to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp.adaptation.calibration import Calibration
from nnunet_fbp.adaptation.measuring import Reference
from nnunet_fbp.adaptation.steps import Match
from nnunet_fbp.model.configuration import Configuration
from nnunet_fbp.model.labels import Organs
from nnunet_fbp.predict.anatomy import is_whole_organ

STOCK_STEP, FAST_STEP = 0.5, 0.75  # between tiles, as a share of their size


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What the stages are to do. No preset or default is left to be worked out.

    Attributes:
        organs: The label values of each organ that is wanted.
        turn: Whether a scan whose header misstates the patient's position is turned before it is labelled.
        find_orientation: Whether orientations are tried, for a model that does not know its own.
        stock_tiles: Whether tiles lie where nnU-Net puts them, and not around the crop.
        full_precision: Whether the network computes as in nnU-Net, and all its logits are kept.
    """

    organs: Organs
    prior: bool
    crop: bool
    turn: bool
    find_orientation: bool
    mirror: bool
    step_size: float
    stock_tiles: bool
    full_precision: bool
    save_probabilities: bool
    show_progress: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each is a flag of nnUNetv2_predict_fbp, and docs/reference.md describes it."""

    adapt: bool = False
    reference: Reference | None = None
    calibration: Calibration | Path | str | None = None
    sigma_mm: float | None = None
    match: Sequence[Match] = ()
    gaussian: bool = False
    model_orientation: str | None = None
    default_preprocessing: bool = False
    prior: bool = True
    atlas: Path | str | None = None
    crop: bool = True
    localizer: Path | str | None = None
    boxes: dict[str, str] = field(default_factory=dict)
    organs: Sequence[str] = ()
    tta: bool | None = None
    exact: bool = False
    step_size: float | None = None
    device: str | None = None
    save_probabilities: bool = False
    show_progress: bool = False

    def resolve(self, configuration: Configuration, own_step: float | None = None) -> Settings:
        """Return the settings for a model, whose tool may have its `own_step`, or refuse options that do not fit."""
        organs = configuration.labels.organs
        if unknown := set(self.organs) - organs.keys():
            raise FBPError(f"The model has no {', '.join(sorted(unknown))}. Its labels are {', '.join(organs)}.")
        if self.step_size is not None and not 0 < self.step_size <= 1:
            raise FBPError(f"The step size must be above 0 and at most 1, not {self.step_size}.")
        if self.exact and (self.atlas or self.localizer):
            raise FBPError("--exact uses no prior and no crop, so it takes neither --atlas nor --localizer.")
        # A network that normalises each tile gives nnU-Net's labels only on nnU-Net's tiles.
        needs_stock_tiles = self.exact or configuration.normalises_tiles
        step_size = self.step_size or own_step or self._default_step(configuration)
        return Settings(
            organs={name: values for name, values in organs.items() if name in (self.organs or organs)},
            prior=self.prior and not self.exact,
            crop=self.crop and not self.exact,
            turn=not self.exact,
            find_orientation=not self.exact,
            mirror=self.exact and not configuration.zooms if self.tta is None else self.tta,
            step_size=step_size,
            stock_tiles=needs_stock_tiles and step_size <= STOCK_STEP,
            full_precision=self.exact,
            save_probabilities=self.save_probabilities,
            show_progress=self.show_progress,
        )

    def _default_step(self, configuration: Configuration) -> float:
        """Depart from nnU-Net's step only where that is measured to be as accurate."""
        if self.exact or not configuration.normalises_tiles:
            return STOCK_STEP if self.exact else FAST_STEP
        is_measured = len(configuration.patch_size) == 3 and all(map(is_whole_organ, configuration.labels.organs))
        return FAST_STEP if is_measured else STOCK_STEP
