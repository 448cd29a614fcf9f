"""The "fbp" section of dataset.json."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from nnunet_fbp.adaptation.steps import Match
from nnunet_fbp.adaptation.training import Method
from nnunet_fbp.model.plans import Schedule

_SpacingMm = Annotated[float, Field(ge=0.1, le=30)]


class Options(Schedule):
    """All options of planning and training. docs/training.md describes each."""

    target: str | None = Field(default=None, min_length=1)
    adaptation: Method | None = None
    match: tuple[Match, ...] = ()
    blur_sigma_mm: float = Field(0.7, gt=0, le=5)
    spacing_mm: _SpacingMm | tuple[_SpacingMm, _SpacingMm, _SpacingMm] | None = None
    patch_size: int = Field(64, ge=16, le=256, multiple_of=16)
    network: Literal["unet", "vnet"] = "unet"
    features: int = Field(16, ge=2, le=128)
    boxes: dict[str, str] = {}
    batch_size: int = Field(4, ge=2, le=256)
    base_model: str | None = Field(default=None, min_length=1)
    keep_base_labels: bool = False

    @model_validator(mode="after")
    def _check_base_model(self) -> Self:
        if self.base_model and (given := self.model_fields_set & {"spacing_mm", "patch_size", "network", "features"}):
            raise ValueError(f"base_model sets {', '.join(sorted(given))}, which must be left out")
        if self.keep_base_labels and not self.base_model:
            raise ValueError("keep_base_labels needs a base_model")
        return self
