"""Volume files whose headers are odd, and names that are."""

import gzip
import io
import os
import struct
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_fbp import FBPError
from nnunet_fbp._support.files import read_csv
from nnunet_fbp.cli.main import main
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.grid import Grid
from nnunet_fbp.scans.volumes import write_volume
from tests.support.bodies import array, small_scan
from tests.support.dicom import write_series
from tests.support.models import stock_model

SCAN = small_scan()


def read(path):
    [case] = find_cases(path)
    return case.read()[0]


def assert_same(scan, expected=SCAN):
    assert Grid.of(scan.image).matches(Grid.of(expected))
    assert np.array_equal(array(scan.image), array(expected))


@pytest.mark.parametrize("given", ["", "case.hdr", "case.img"])
def test_a_header_with_its_image_is_one_case(tmp_path, given):
    sitk.WriteImage(SCAN, tmp_path / "case.hdr")
    assert [case.file_name for case in find_cases(tmp_path / given)] == ["case.nii.gz"]
    assert_same(read(tmp_path / given))


def test_analyze_is_read_with_a_warning_of_its_orientation(tmp_path):
    nib.save(nib.AnalyzeImage(array(SCAN).T, np.diag([*SCAN.GetSpacing(), 1])), tmp_path / "case.img.gz")
    scan = read(tmp_path)
    assert np.array_equal(array(scan.image), array(SCAN))
    assert "no orientation" in scan.remarks.warnings[0]


@pytest.mark.parametrize(
    "patches",
    [[(112, "<2f", 1, np.nan)], [(280, "<12f", *[0] * 12)], [(254, "<h", 0), (256, "<3f", 0, 0, 1.0001)]],
    ids=["NaN intercept", "empty sform", "long quaternion"],
)
def test_a_flawed_nifti_header_is_read_and_not_handed_on(tmp_path, patches):
    write_volume(SCAN, path := tmp_path / "in/case.nii")
    content = bytearray(path.read_bytes())
    for offset, layout, *values in patches:
        struct.pack_into(layout, content, offset, *values)
    path.write_bytes(content)
    assert_same(scan := read(path))
    write_volume(scan.image, tmp_path / "out.nii", scan.nifti_header)
    assert np.abs(np.diag(nib.load(tmp_path / "out.nii").affine)[:3]) == pytest.approx(SCAN.GetSpacing())


NRRD = "NRRD0004\ntype: short\ndimension: 3\nsizes: 24 28 20\nendian: little\nencoding: raw\ndata file: case.raw\n"
META = "ObjectType = Image\nNDims = 3\nDimSize = 24 28 20\nElementType = MET_SHORT\n"


def detached(folder, text):
    (folder / "case.raw").write_bytes(array(SCAN).tobytes())
    path = folder / ("case.nhdr" if text.startswith("NRRD") else "case.mhd")
    path.write_text(text + "ElementDataFile = case.raw\n" * (path.suffix == ".mhd"))
    return path


@pytest.mark.parametrize(
    ("text", "orientation", "warning"),
    [
        (NRRD + 'space: RAS\nspace directions: (.3,0,0) (0,.25,0) (0,0,.4)\nspace units: "cm" "cm" "cm"\n', "RAS", ""),
        (NRRD + "space: scanner-xyz\nspace directions: (3,0,0) (0,2.5,0) (0,0,4)\n", "LPS", "no orientation"),
        (NRRD + 'spacings: .003 .0025 .004\nunits: "m" "m" "m"\n', "LPS", "no orientation"),
        (META + "ElementSpacing = .3 .25 .4\nDistanceUnits = cm\nTransformMatrix = 1 0 0 0 1 0 0 0 1\n", "LPS", ""),
        (META + "ElementSpacing = 3 2.5 4\n", "LPS", "no orientation"),
        (META + "ElementSpacing = 3 2.5 4\nAnatomicalOrientation = LPI\n", "RAS", "only the letters"),
    ],
)
def test_stated_units_and_spaces_are_read_and_assumed_ones_are_marked(tmp_path, text, orientation, warning):
    scan = read(detached(tmp_path, text))
    assert scan.image.GetSpacing() == pytest.approx(SCAN.GetSpacing())
    assert Grid.of(scan.image).orientation == orientation
    assert [warning in found for found in scan.remarks.warnings] == [True] * bool(warning)


def test_no_spacing_is_marked_and_unknown_units_are_refused(tmp_path):
    assert "no spacing" in read(detached(tmp_path, META)).remarks.warnings[0]
    with pytest.raises(FBPError, match="furlong"):
        read(detached(tmp_path, NRRD + 'spacings: 1 1 1\nunits: "furlong" "furlong" "furlong"\n'))


@pytest.mark.parametrize("line", ["NDims = 65535", "NDims = -1", "DimSize = 24 28", "CompressedDataSize = 1e30"])
def test_counts_that_would_crash_itk_are_refused(tmp_path, line):
    with pytest.raises(FBPError, match=r"damaged|truncated"):
        find_cases(detached(tmp_path, f"{META}{line}\n"))[0].read()


@pytest.mark.parametrize("name", ["case.nii", "case.nii.gz", "case.mhd", "case.nhdr"])
def test_a_header_that_claims_gigabytes_is_refused_before_memory_is_taken(tmp_path, monkeypatch, name):
    if "nii" in name:
        header = nib.Nifti1Header()
        header.set_data_shape((1024, 1024, 2000))
        (tmp_path / name).write_bytes((gzip.compress if name.endswith("gz") else bytes)(header.binaryblock))
    else:
        detached(tmp_path, (META if "mhd" in name else NRRD).replace("24 28 20", "1024 1024 2000"))
    monkeypatch.delattr(Grid, "blank")
    monkeypatch.delattr(sitk.ImageFileReader, "Execute")
    with pytest.raises(FBPError, match="is truncated"):
        read(tmp_path / name)


def test_continuing_notices_new_voxels_behind_the_same_header(run, tmp_path):
    (tmp_path / "in").mkdir()
    detached(tmp_path / "in", META + "ElementSpacing = 3 2.5 4\n")
    run(line := f"predict -i in -o out -m {stock_model(tmp_path / 'model')} --continue_prediction")
    before = array(sitk.ReadImage("out/case.mha"))
    Path("in/case.raw").write_bytes(array(small_scan(1)).tobytes())
    run(line)
    assert not np.array_equal(array(sitk.ReadImage("out/case.mha")), before)


def test_no_name_stops_a_batch(run, tmp_path):
    latin, uid = os.fsdecode(b"Z\xfcrich"), "1.2.840." + "1234567." * 7
    write_series(tmp_path / "in" / latin / "series", [0, 3, 6])
    write_volume(SCAN, tmp_path / "in" / f"{latin}.nrrd")
    detached(tmp_path / "in" / latin, META + "ElementSpacing = 3 2.5 4\n")
    for last in "12":
        write_series(tmp_path / "in" / uid / uid / uid / uid / last, [0, 3, 6])
    run(f"predict -i in -m {stock_model(tmp_path / 'model')} --dicom-seg --report -o", latin)
    rows = read_csv(Path(latin, "summary.csv"))
    assert [row["status"] for row in rows] == ["done"] * 5
    assert [row["case"] for row in rows[2:]] == ["Zürich", "Zürich_case", "Zürich_series"]


def test_a_console_without_greek_letters_gets_its_output(sites, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", console := io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True))
    assert main(["compare", str(tmp_path / "a"), str(tmp_path / "b.nii.gz")]) == 0
    assert b"turns A into B" in console.buffer.getvalue()
