"""What the values of a label map mean."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from atlas import Atlas
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json

Organs = dict[str, tuple[int, ...]]  # the label values of each, by name

_SYNONYMS = {"l": "left", "r": "right", "lt": "left", "rt": "right", "urinary": "", "femur": "femoral"}


def words_of(name: str) -> frozenset[str]:
    """Return a label's words, in which kidney_left, "Left Kidney" and Kidney_L agree."""
    return frozenset(_SYNONYMS.get(word, word) for word in re.findall(r"[^\W_]+", name.lower())) - {""}


def same_name(label: str, names: Iterable[str]) -> str | None:
    """Return the name that is a label's own, or else has the same words."""
    alike = [name for name in names if words_of(name) == words_of(label)]
    return label if label in alike else next(iter(alike), None)


@dataclass(frozen=True)
class Labels:
    """What the network's outputs (heads) mean. With regions, each head is a sigmoid of its own."""

    names: tuple[str, ...]
    values: tuple[int, ...]
    members: tuple[tuple[int, ...], ...]
    has_regions: bool

    @classmethod
    def from_dataset(cls, dataset: Json) -> Self:
        """Read the labels of a dataset.json."""
        members = {
            name: tuple(map(int, value if isinstance(value, list | tuple) else [value]))
            for name, value in dataset["labels"].items()
            if name != "ignore"
        }
        if any(len(values) > 1 for values in members.values()):
            del members["background"]
            return cls(tuple(members), tuple(dataset["regions_class_order"]), tuple(members.values()), True)
        names = {values[0]: name for name, values in members.items()}
        order = sorted(names)
        return cls(tuple(names[v] for v in order), tuple(order), tuple((v,) for v in order), False)

    @property
    def by_name(self) -> dict[str, int]:
        """The value that each head but the background leaves in a label map."""
        return {name: value for name, value in zip(self.names, self.values, strict=True) if value != 0}

    @property
    def organs(self) -> Organs:
        """The label values of each head but the background."""
        return {name: values for name, values in zip(self.names, self.members, strict=True) if values != (0,)}

    def check_atlas(self, atlas: Atlas, owner: object) -> None:
        """Refuse an atlas whose values mean other organs than they do for `owner`, as it would erase them."""
        names = {value: name for name, value in self.by_name.items()}
        for organ in atlas.organs:
            if names.get(organ.value, organ.name).casefold() != organ.name.casefold():
                raise FBPError(
                    f"Label {organ.value} is {organ.name} in the atlas but {names[organ.value]} in {owner}. "
                    "Build the atlas from a dataset with the same labels."
                )
