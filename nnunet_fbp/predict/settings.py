"""The options of prediction."""

from dataclasses import dataclass, field
from pathlib import Path

from nnunet_fbp.adaptation import Reference
from nnunet_fbp.errors import FBPError


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Each is a flag of nnUNetv2_predict_fbp, and docs/reference.md describes it."""

    adapt: bool = False
    reference: Reference | None = None
    gaussian: bool = False
    model_orientation: str | None = None
    prior: bool = True
    atlas: Path | str | None = None
    crop: bool = True
    localizer: Path | str | None = None
    boxes: dict[str, str] = field(default_factory=dict)
    organs: tuple[str, ...] = ()
    tta: bool | None = None
    exact: bool = False
    step_size: float | None = None
    device: str | None = None
    save_probabilities: bool = False
    show_progress: bool = False

    def __post_init__(self) -> None:
        if self.step_size is not None and not 0 < self.step_size <= 1:
            raise FBPError(f"The step size must be above 0 and at most 1, not {self.step_size}.")
        if self.exact and (self.atlas or self.localizer):
            raise FBPError("--exact uses no prior and no crop, so it takes neither --atlas nor --localizer.")

    @property
    def mirrors(self) -> bool:
        """Whether to average over the mirrorings that the model allows."""
        return self.exact if self.tta is None else self.tta
