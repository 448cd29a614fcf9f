"""A body-mask atlas that tells where organs can be (after Huang et al. 2021). It stands alone.

`build_atlas` learns from labelled scans. `Prior.of` places atlases on a new scan, and `Prior.review`
clears a label map of strays.
"""

from atlas.body import Body, body_mask
from atlas.building import build_atlas
from atlas.maps import Atlas, AtlasError
from atlas.prior import Prior
from atlas.review import Review

__all__ = ["Atlas", "AtlasError", "Body", "Prior", "Review", "body_mask", "build_atlas"]
