"""A SNOMED CT code, a side and a colour for each label, by its name."""

import colorsys
import zlib
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field, RootModel

from atlas.maps import is_lesion
from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Schema, read_csv, read_json, validate
from nnunet_fbp.model.labels import Labels, same_name, words_of
from nnunet_fbp.scans.segments import Code, Segment

_SIDES = {"left": Code("7771000", "SCT", "Left"), "right": Code("24028007", "SCT", "Right")}
_ANATOMY = Code("123037004", "SCT", "Anatomical Structure")
_FINDING = Code("49755003", "SCT", "Morphologically Altered Structure")
_TISSUE = Code("85756007", "SCT", "Tissue")
# Neighbours differ clearly, and none is grey, which is left to the scan.
_COLOURS = {
    "lung_left": "#3b8fe0",
    "lung_right": "#35d0d8",
    "liver": "#e8604c",
    "spleen": "#c75fe0",
    "kidney_left": "#4cc94c",
    "kidney_right": "#e8d23c",
    "psoas_left": "#f59b2e",
    "psoas_right": "#8f86ff",
}


class _Term(Schema):
    code: str | None = Field(default=None, pattern=r"^[\w.-]{1,16}$")
    scheme: str = Field(default="SCT", pattern=r"^[\w.-]{1,16}$")
    meaning: str | None = Field(default=None, pattern=r"^[^\\^~|\r\n]{1,64}$")
    side: Literal["left", "right"] | None = None
    colour: str | None = Field(default=None, pattern="^#[0-9a-fA-F]{6}$")


def colour_of(name: str) -> tuple[int, int, int]:
    """Return a label's red, green and blue from 0 to 255. They depend on its words alone, whatever the model."""
    if known := same_name(name, _COLOURS):
        return _rgb(_COLOURS[known])
    hue, saturation, brightness, _ = zlib.crc32(" ".join(sorted(words_of(name))).encode()).to_bytes(4)
    red, green, blue = colorsys.hsv_to_rgb(hue / 256, 0.5 + saturation / 640, 190 + brightness / 4)
    return round(red), round(green), round(blue)


def segments_of(labels: Labels, codes: Path | str | None = None) -> list[Segment]:
    """Return a segment for each organ. A file of `codes` overrules what the names tell."""
    given = validate(RootModel[dict[str, _Term]], read_json(Path(codes)), codes).root if codes else {}
    if unknown := [name for name in given if not same_name(name, labels.organs)]:
        raise FBPError(f"{codes} names {', '.join(unknown)}, but the model's labels are {', '.join(labels.organs)}.")
    segments = []
    for name, members in labels.organs.items():
        words, own = words_of(name), given.get(same_name(name, given) or "") or _Term()
        category, kind = _FINDING if is_lesion(name) else _ANATOMY, _code_of(words.difference(_SIDES))
        if own.code:
            kind = Code(own.code, own.scheme, own.meaning or " ".join(name.split("\\"))[:64])
        sides = [own.side] if own.side else list(words & _SIDES.keys())
        side, colour = (
            _SIDES[sides[0]] if len(sides) == 1 else None,
            _rgb(own.colour) if own.colour else colour_of(name),
        )
        segments.append(Segment(name, labels.by_name[name], members, colour, category, kind, side))
    return segments


def _code_of(words: frozenset[str]) -> Code:
    """Return the code of just these words, or of a lesion among them, as in "liver tumour"."""
    table = _table()
    lesions = (table[key] for word in sorted(words) if is_lesion(word) and (key := frozenset([word])) in table)
    return table.get(words) or next(lesions, _TISSUE)


@cache
def _table() -> dict[frozenset[str], Code]:
    rows = read_csv(Path(__file__).with_name("known") / "snomed.csv")
    return {words_of(row["name"]): Code(row["code"], "SCT", row["meaning"]) for row in rows}


def _rgb(text: str) -> tuple[int, int, int]:
    red, green, blue = bytes.fromhex(text[1:])
    return red, green, blue
