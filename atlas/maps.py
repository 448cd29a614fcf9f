"""An atlas, and its file."""

import io
import re
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, Self

import numpy as np
import SimpleITK as sitk
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from atlas.space import SPACING_MM, Matrix, lps_image

_MOST_BYTES = 2**30
# The share of a label that another patient's overlaps. Kidneys reach 0.35, and tumours in an organ under 0.1.
_LEAST_OVERLAP = 0.18
_LESION = re.compile(
    r"tumou?r|lesion|cyst|mass(es)?(?![a-z])|nodule|meta[s_]|cancer|carcinoma|node|stone|thromb|embol|ha?emorrhage"
    r"|bleed|effusion|[cgp]tv",
    re.IGNORECASE,
)


def is_lesion(name: str) -> bool:
    """Tell whether a label's name is a finding's, of which a patient may have any number, anywhere."""
    return bool(_LESION.search(name))


def is_steady(name: str, organ_map: NDArray[np.uint8], scans: int) -> bool:
    """Tell whether a label's map proves an organ that every patient has in much the same place.

    With the frequency f, a scan's label overlaps the mean label by Σf² / Σf, of which 1 / scans is with itself.
    """
    frequency = (organ_map[organ_map > 1] - 1) / 254
    overlap = (frequency**2).sum() / max(frequency.sum(), 1e-9)
    return not is_lesion(name) and bool(overlap - 1 / scans >= _LEAST_OVERLAP * (1 - 1 / scans))


class AtlasError(ValueError):
    """Input that an atlas cannot be built from or applied to."""


class Organ(BaseModel):
    """A label with a fixed place. `scattered` ones, such as ribs, normally come in distant pieces."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)
    name: str
    value: int = Field(ge=1)
    typical_ml: float = Field(gt=0)
    scattered: bool
    partner: int | None


class _Header(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)
    format: Literal["nnunet-fbp-atlas"]
    version: Literal[1]
    origin_mm: tuple[float, float, float]
    scans: int = Field(ge=1)
    organs: tuple[Organ, ...]
    unlimited: dict[str, int]


@dataclass(frozen=True, eq=False)
class Atlas:
    """A mean body, and a map for each organ: 0 where it is implausible, else 1 + 254 × its frequency."""

    template: sitk.Image
    organs: tuple[Organ, ...]
    maps: NDArray[np.uint8]
    unlimited: dict[str, int]
    scans: int

    @cached_property
    def steady(self) -> tuple[Organ, ...]:
        """The organs that may be limited. Atlases of version 0.1 also hold maps of labels that may not."""
        return tuple(o for o, own in zip(self.organs, self.maps, strict=True) if is_steady(o.name, own, self.scans))

    def renamed(self, labels: Mapping[str, tuple[str, int]], others: Mapping[str, int]) -> Atlas:
        """Return the atlas of only some `labels`, each under a new name and value, with no limit on the `others`."""
        kept = [number for number, organ in enumerate(self.organs) if organ.name in labels]
        values = {organ.value: labels[organ.name][1] for organ in self.organs if organ.name in labels}
        organs = tuple(
            organ.model_copy(
                update={
                    "name": labels[organ.name][0],
                    "value": values[organ.value],
                    "partner": values.get(organ.partner or 0),
                }
            )
            for organ in (self.organs[number] for number in kept)
        )
        unlimited = dict(labels[name] for name in self.unlimited if name in labels) | dict(others)
        return Atlas(self.template, organs, self.maps[kept], unlimited, self.scans)

    def look_up(self, number: int, points_mm: Matrix) -> NDArray[np.uint8]:
        """Return an organ's map at points. Its end slices go on for ever, as nothing is known beyond them."""
        index = np.rint((points_mm - self.template.GetOrigin()) / SPACING_MM).astype(np.intp)
        x, y, z = index.clip(0, np.array(self.template.GetSize()) - 1).T
        return np.asarray(self.maps[number, z, y, x])

    def to_bytes(self, comment: str = "") -> bytes:
        """Return the atlas as a NumPy .npz archive, which holds no pickle."""
        header = _Header(
            format="nnunet-fbp-atlas",
            version=1,
            origin_mm=self.template.GetOrigin(),
            scans=self.scans,
            organs=self.organs,
            unlimited=self.unlimited,
        )
        buffer = io.BytesIO()
        template = sitk.GetArrayViewFromImage(self.template).astype(np.float16)
        np.savez_compressed(buffer, header=header.model_dump_json(), template=template, maps=self.maps)
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.comment = comment.encode()
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, source: object = "The atlas") -> Self:
        """Read what `to_bytes` wrote."""
        try:
            if sum(item.file_size for item in zipfile.ZipFile(io.BytesIO(content)).infolist()) > _MOST_BYTES:
                raise ValueError("it unpacks to more than 1 GiB")
            with np.load(io.BytesIO(content), allow_pickle=False) as archive:
                header = _Header.model_validate_json(str(archive["header"]))
                template, maps = archive["template"].astype(np.float32), archive["maps"].astype(np.uint8)
            if template.ndim != 3 or maps.shape != (len(header.organs), *template.shape):
                raise ValueError("its maps do not match its organs and template")
        except ValidationError as error:
            fault = error.errors()[0]
            raise AtlasError(f"{source}: {'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
        except (ValueError, KeyError, zipfile.BadZipFile, zlib.error) as error:
            raise AtlasError(f"{source} is not an atlas, or is damaged: {error}") from None
        return cls(lps_image(template, header.origin_mm), header.organs, maps, header.unlimited, header.scans)

    @classmethod
    def load(cls, path: Path | str) -> Self:
        """Read an atlas's file."""
        return cls.from_bytes(Path(path).read_bytes(), path)
