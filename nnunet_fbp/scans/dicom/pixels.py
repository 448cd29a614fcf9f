"""The HU of DICOM slices."""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cc3d
import numpy as np
import pydicom
import SimpleITK as sitk
from numpy.typing import NDArray
from pydicom.uid import ImplicitVRLittleEndian

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.scans.dicom.headers import Slice

AIR_HU = -1024
_DECODING_TAGS = [
    *"SOPClassUID SOPInstanceUID SamplesPerPixel PhotometricInterpretation NumberOfFrames Rows Columns".split(),
    *"BitsAllocated BitsStored HighBit PixelRepresentation PixelData".split(),
    *"PixelPaddingValue PixelPaddingRangeLimit".split(),
]

# They quote a header's values, and a filter that is lifted again would not hold across threads.
warnings.filterwarnings("ignore", module="pydicom")


def read_planes(slices: Sequence[Slice]) -> list[NDArray[Any]]:
    """Return each slice in HU, with air in place of its padding."""
    decoded = lru_cache(maxsize=4)(_stored_values)

    def read(item: Slice) -> NDArray[Any]:
        try:
            frames, padding = decoded(item.path)
            stored = frames.reshape(-1, *item.shape)[item.frame]
        except Exception:  # pydicom raises many kinds on a damaged file.
            raise FBPError(f"the pixels of {item.path.name} are truncated or damaged.") from None
        return _hounsfield(stored, item.rescale, padding)

    first = read(slices[0])  # A file of many frames is then decoded by one thread only.
    return [first, *thread_map(read, slices[1:])]


def _stored_values(path: Path) -> tuple[NDArray[Any], list[int]]:
    """Return a file's values as they are stored, and the ends of its range of padding."""
    file = pydicom.dcmread(path, force=True, specific_tags=_DECODING_TAGS)
    syntax = file.file_meta.setdefault("TransferSyntaxUID", ImplicitVRLittleEndian).value
    frames = _decompressed(file) if syntax.is_compressed else file.pixel_array
    # Writers often give a negative value in the unsigned form.
    ends = [value for tag in ("PixelPaddingValue", "PixelPaddingRangeLimit") if (value := file.get(tag)) is not None]
    return frames, sorted(np.array(ends, np.int64).astype(frames.dtype).tolist())


def _decompressed(file: pydicom.Dataset) -> NDArray[Any]:
    """Decode with GDCM, which knows every codec. It is shown neither a rescale to apply nor MONOCHROME1 to invert."""
    file.PhotometricInterpretation = "MONOCHROME2"
    with TemporaryDirectory() as folder:
        file.save_as(path := Path(folder, "frames.dcm"))
        return np.asarray(sitk.GetArrayFromImage(sitk.ReadImage(path, imageIO="GDCMImageIO")))


def _hounsfield(stored: NDArray[Any], rescale: tuple[float, float], padding: Sequence[int]) -> NDArray[Any]:
    slope, intercept = rescale
    hu = stored * np.float32(slope) + np.float32(intercept)
    # Padding that is as low as air stays, as real air may share its value.
    if padding and max(end * slope + intercept for end in padding) > -1000:
        # Only what reaches the edge is padding, since some files name a value that tissue has too.
        parts = cc3d.connected_components((stored >= padding[0]) & (stored <= padding[-1]), connectivity=4)
        outer = np.unique(np.concatenate([parts[[0, -1]], parts[:, [0, -1]]], None))
        hu[np.isin(parts, outer[outer > 0])] = AIR_HU
    is_whole = slope.is_integer() and intercept.is_integer() and -(2**15) <= hu.min() <= hu.max() < 2**15
    return np.asarray(hu, np.int16 if is_whole else np.float32)
