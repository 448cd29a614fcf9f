"""DICOM series of a scene that is known at every point."""

import numpy as np
import SimpleITK as sitk
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian, generate_uid

from nnunet_fbp.scans.grid import Grid

SIDE, PIXEL_MM = 48, 2.0
PATIENT = "Secret^Patient", "ID-4711-SECRET"
STUDY, FRAME = generate_uid(), generate_uid()
AXIAL = 1, 0, 0, 0, 1, 0


def scene(points_mm):
    """A rod of tissue whose HU rise differently along each axis, in air."""
    x, y, z = np.moveaxis(points_mm, -1, 0)
    return np.where(np.hypot(x, y) < 32, 2 * x + 3 * y + 5 * z, -1000)


def points_of(image):
    grid = Grid.of(image)
    index = np.stack(np.indices(grid.shape_zyx)[::-1], -1)
    return index @ grid.affine[:3, :3].T + grid.affine[:3, 3]


def error_hu(image, values, offset=0):
    """The largest difference from the scene, well inside the rod."""
    points = points_of(image)
    return np.abs(values - offset - scene(points))[np.hypot(points[..., 0], points[..., 1]) < 20].max()


def write_series(folder, heights_mm, cosines=AXIAL, *, prefix="", offset_hu=0, first_instance=1, pixels=None, **tags):
    folder.mkdir(parents=True, exist_ok=True)
    row, column = np.reshape(cosines, (2, 3)) * PIXEL_MM
    series = generate_uid()
    for number, height in enumerate(heights_mm, start=first_instance):
        corner = [0, 0, height] - (row + column) * (SIDE - 1) / 2
        hu = scene(corner + np.arange(SIDE)[:, None, None] * column + np.arange(SIDE)[:, None] * row)
        file = Dataset()
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        file.update(
            {
                "SOPClassUID": CTImageStorage,
                "SOPInstanceUID": generate_uid(),
                "StudyInstanceUID": STUDY,
                "SeriesInstanceUID": series,
                "FrameOfReferenceUID": FRAME,
                "PatientName": PATIENT[0],
                "PatientID": PATIENT[1],
                "Modality": "CT",
                "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
                "SeriesNumber": 2,
                "InstanceNumber": number,
                "ImagePositionPatient": corner.round(4).tolist(),
                "ImageOrientationPatient": np.round(cosines, 7).tolist(),
                "PixelSpacing": [PIXEL_MM] * 2,
                "SliceThickness": 3,
                "RescaleIntercept": -1024,
                "RescaleSlope": 1,
            }
            | tags
        )
        stored = np.rint(hu + offset_hu * (hu > -1000) + 1024).astype(np.uint16)
        file.set_pixel_data(stored if pixels is None else pixels, "MONOCHROME2", 16, generate_instance_uid=False)
        file.save_as(folder / f"{prefix}{number * 7919 % 1000}", enforce_file_format=True)
    return folder


def write_slices(folder, scan, numbers, **more):
    """Write some slices of an axial image in LPS."""
    for number in numbers:
        pixels = (sitk.GetArrayViewFromImage(scan)[number] + 1024).astype(np.uint16)
        place = list(scan.TransformIndexToPhysicalPoint((0, 0, int(number))))
        tags = {"PixelSpacing": list(scan.GetSpacing()[1::-1]), "ImagePositionPatient": place}
        write_series(folder, [0], first_instance=int(number), pixels=pixels, SeriesInstanceUID=FRAME, **tags | more)
