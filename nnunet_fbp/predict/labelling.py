"""What one network, or all of a model's together, made of a scan, once the scores are gone."""

from collections import Counter
from dataclasses import dataclass

from atlas import Review
from nnunet_fbp.predict.orientation.search import FoundOrientation
from nnunet_fbp.predict.quality import OrganResult


@dataclass(frozen=True)
class Labelling:
    """The organs that were found, where each was sought, what the prior did, and how the network was run."""

    organs: dict[str, OrganResult]
    searched: dict[str, list[str]]
    review: Review | None
    orientation: FoundOrientation | None
    tiles: Counter[str]
    engine: str

    @property
    def has_prior(self) -> bool:
        """Whether there is a prior, and it was not skipped."""
        return self.review is not None and not self.review.skip_reason

    def merged(self, later: Labelling) -> Labelling:
        """Return the account of this network and a later one."""
        review = self.review.joined(later.review) if self.review and later.review else None
        is_worse = later.orientation and (later.orientation.is_poor or later.orientation.rival)
        orientation = later.orientation if is_worse else self.orientation
        return Labelling(
            self.organs | later.organs,
            self.searched | later.searched,
            review,
            orientation,
            self.tiles + later.tiles,
            self.engine,
        )
