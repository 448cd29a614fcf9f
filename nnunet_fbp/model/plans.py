"""The "fbp" section of the plans, which FBPPlanner adds to nnU-Net's."""

from typing import Literal, Self

from pydantic import Field, PositiveInt

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, Schema, optional, validate
from nnunet_fbp.adaptation.profile import Profile
from nnunet_fbp.adaptation.training import TrainingAdaptation

_VERSION = 1


class Schedule(Schema):
    """The options that change training but not the preprocessed data."""

    epochs: PositiveInt = 1000
    steps_per_epoch: PositiveInt = 250
    minutes: float | None = optional(gt=0)
    optimizer: Literal["muon", "sgd"] = Field("muon", exclude_if=lambda name: name == "muon")
    organ_share: float = Field(0.67, ge=0, le=1)
    learning_rate: float | None = Field(None, gt=0, lt=1)
    augmentation: Literal["standard", "strong"] = "standard"
    seed: int | None = Field(None, ge=0, lt=2**31)


class FineTuning(Schema):
    """What training must know of the model that it starts from.

    Attributes:
        heads: For each output, the base's output of the same name, if it has one.
        added_labels: The base's other labels, where they are kept, under the values that were free.
    """

    same_labels: bool
    heads: tuple[int | None, ...] = ()
    added_labels: dict[str, int] = {}


class PluginPlans(Schema):
    """The section's content. `profile` holds the kernels that the network has seen. It names no case and no path."""

    version: int = _VERSION
    adaptation: TrainingAdaptation
    profile: Profile
    schedule: Schedule
    boxes: dict[str, str]
    base_model: FineTuning | None = None

    @classmethod
    def of(cls, plans: Json) -> Self | None:
        """Return the section of some plans, or None if another planner made them."""
        if "fbp" not in plans:
            return None
        if plans["fbp"].get("version") != _VERSION:
            raise FBPError("The plans were made by a newer nnunet-fbp. Upgrade to use them.")
        return validate(cls, plans["fbp"], 'The "fbp" section of the plans')

    def as_json(self) -> Json:
        """Return the section as it is stored."""
        return self.model_dump(mode="json", exclude=None if self.base_model else {"base_model"})
