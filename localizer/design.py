"""The settings that define a localizer's input and network."""

from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, model_validator


class Design(BaseModel):
    """The defaults are sized for a CPU, and `Design.paper()` is Xu et al.'s network.

    Attributes:
        shape_zyx: The input, in voxels.
        field_mm: What the input covers along z, y and x; longer scans take several windows. With None,
            the whole scan is stretched over the input.
        edges: The filter for the third channel. With None, HU is the only channel.
        stride: The backbone's, in voxels.
        width: A factor on the channels of every layer, up to `most_channels`.
        collapse: How a branch reduces the two other axes: by unpadded convolutions, or by their maximum.
        least_width_mm: A body that is narrower is magnified to this width, so that a child looks like an adult.
        shared: Whether the three branches have one backbone.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    shape_zyx: tuple[int, int, int] = (80, 48, 64)
    field_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = (520.0, 288.0, 384.0)
    edges: Literal["sobel", "log", "canny"] | None = "sobel"
    backbone: Literal["alexnet", "vgg16", "resnet34"] = "vgg16"
    stride: Literal[4, 8, 16] = 4
    width: float = Field(0.25, gt=0, le=2)
    most_channels: int = Field(64, ge=1, le=1024)
    collapse: Literal["convolution", "maximum"] = "maximum"
    shared: bool = True
    least_width_mm: PositiveFloat | None = 230.0

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if any(size % self.stride or not 0 < size <= 512 for size in self.shape_zyx):
            raise ValueError(f"each side of shape_zyx must be a multiple of the stride, {self.stride}, up to 512")
        return self

    @classmethod
    def paper(cls) -> Self:
        """Return the published network."""
        return cls(
            shape_zyx=(512, 256, 256),
            field_mm=None,
            backbone="alexnet",
            stride=16,
            width=1,
            most_channels=1024,
            collapse="convolution",
            least_width_mm=None,
        )

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the network's input, channels first."""
        return 3 if self.edges else 1, *self.shape_zyx

    def channels(self, published: int) -> int:
        """Return the width of a layer that has this many channels in its paper."""
        return max(1, min(round(published * self.width), self.most_channels))
