import gzip

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from nnunet_fbp import FBPError
from nnunet_fbp.scans.cases import read_labels
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.grid import Grid, reorientation
from nnunet_fbp.scans.nifti import ras_affine
from nnunet_fbp.scans.volumes import write_volume
from tests.support.bodies import ORIENTATIONS, array, like, small_scan

SCAN = small_scan()
XYZ, AFFINE = array(SCAN).T, ras_affine(Grid.of(SCAN))


def read(path):
    [case] = find_cases(path)
    return case.read()[0]


def is_clean(scan):
    return np.allclose(array(scan.image), array(SCAN), atol=0.1) and Grid.of(scan.image).matches(Grid.of(SCAN))


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd", ".mha"])
@pytest.mark.parametrize("seed", range(4))
def test_oblique_grids_agree_with_itk_in_both_directions(tmp_path, ending, seed):
    scan = small_scan()
    scan.SetDirection((Rotation.random(random_state=seed).as_matrix() * [1, (-1) ** seed, 1]).ravel())
    sitk.WriteImage(scan, tmp_path / f"theirs{ending}")
    write_volume(scan, tmp_path / f"ours{ending}")
    for result in (read(tmp_path / f"theirs{ending}").image, sitk.ReadImage(tmp_path / f"ours{ending}")):
        assert Grid.of(result).affine == pytest.approx(Grid.of(scan).affine, abs=1e-3)
        assert np.array_equal(array(result), array(scan))


def test_reorientation_agrees_with_itk_for_all_48():
    for code in ORIENTATIONS:
        axes, flips = reorientation("LPS", code)
        assert np.array_equal(
            np.flip(array(SCAN).transpose(axes), np.flatnonzero(flips)), array(sitk.DICOMOrient(SCAN, code))
        )


def _scaled():
    file = nib.Nifti1Image(XYZ.astype(np.float32), AFFINE)
    file.set_data_dtype(np.uint16)
    return file


def _in_metres():
    file = nib.Nifti1Image(XYZ, np.diag([1e-3, 1e-3, 1e-3, 1]) @ AFFINE)
    file.header.set_xyzt_units("meter")
    return file


@pytest.mark.parametrize(
    "file",
    [
        nib.Nifti1Image(XYZ[..., None], AFFINE),
        nib.Nifti1Image(XYZ.astype(np.float64), AFFINE),
        nib.Nifti1Image(XYZ, AFFINE, nib.Nifti1Header(endianness=">")),
        nib.Nifti2Image(XYZ, AFFINE),
        _scaled(),
        _in_metres(),
    ],
    ids=["4-D", "float", "big-endian", "NIfTI-2", "scaled", "metres"],
)
def test_every_form_of_nifti_reads_as_the_clean_file_and_takes_results(tmp_path, file):
    nib.save(file, tmp_path / "scan.nii.gz")
    scan = read(tmp_path / "scan.nii.gz")
    assert is_clean(scan)
    write_volume(scan.image, tmp_path / "result.nii.gz", scan.nifti_header)
    assert is_clean(read(tmp_path / "result.nii.gz"))


@pytest.mark.parametrize(
    ("written", "renamed"),
    [
        ("a.nii.gz", "Patiënt 1.NII.GZ"),
        ("a.nii.gz", "a"),
        ("a.nii", "b.nii.gz"),
        ("a.nrrd", "A.NRRD"),
        ("a.nrrd", "a"),
        ("a.mha", "A.MHA"),
        ("a.mha", "a"),
    ],
)
def test_names_and_endings_do_not_matter(tmp_path, written, renamed):
    sitk.WriteImage(SCAN, tmp_path / written)
    (tmp_path / written).rename(tmp_path / renamed)
    assert is_clean(read(tmp_path))


def test_a_4d_nrrd_of_one_volume_is_a_scan(tmp_path):
    sitk.WriteImage(sitk.JoinSeries([SCAN]), tmp_path / "a.nrrd")
    assert is_clean(read(tmp_path))


def test_the_sform_wins_with_a_note_and_results_keep_both_forms(tmp_path):
    sheared = AFFINE.copy()
    sheared[0, 2] = 0.02
    file = nib.Nifti1Image(XYZ, sheared)
    file.header.set_qform(np.eye(4), 1)
    file.header["descrip"] = "a patient's name"
    nib.save(nib.Nifti1Image(XYZ, None, file.header), tmp_path / "scan.nii")
    scan = read(tmp_path / "scan.nii")
    assert ras_affine(Grid.of(scan.image)) == pytest.approx(sheared)
    assert "sform is used" in scan.remarks.notes[0]
    write_volume(scan.image, tmp_path / "out.nii", scan.nifti_header)
    header = nib.load(tmp_path / "out.nii").header
    assert header.get_sform() == pytest.approx(sheared)
    assert np.array_equal(header.get_qform(), np.eye(4))
    assert header["descrip"] == b""


HU = array(SCAN).astype(np.float32) + np.random.default_rng(0).normal(0, 10, XYZ.T.shape).astype(np.float32)


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        (np.interp(HU, [-160, 240], [0, 255]).round(), "windowed to 0-255"),
        ((HU - HU.mean()) / HU.std(), "normalised"),
        (np.maximum(HU + 1024, 0), "offset by 1024"),
        (HU.clip(-160, 240), "clipped to a window"),
        (np.abs(HU + 1000) * 0.4, "MR"),
        ((HU > 0).astype(np.uint8), "label map"),
        (np.where(HU > 400, np.nan, HU), "NaN"),
        (HU * 0, "blank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_values_that_are_not_hu_name_the_file_and_the_cause(tmp_path, values, cause):
    write_volume(like(values, SCAN), tmp_path / "odd.nii.gz")
    with pytest.raises(FBPError, match=f"odd.nii.gz: .*{cause}"):
        read(tmp_path)


@pytest.mark.parametrize("ending", [".nii.gz", ".nii", ".nrrd", ".mha"])
@pytest.mark.parametrize("share", [0, 0.7])
def test_a_truncated_file_is_named(tmp_path, ending, share):
    path = tmp_path / f"cut{ending}"
    write_volume(like(HU, SCAN), path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(FBPError, match=f"cut{ending}: .*truncated"):
        read(path)


@pytest.mark.parametrize("scale", [1e-3, 100])
def test_absurd_spacing_is_refused(tmp_path, scale):
    nib.save(nib.Nifti1Image(XYZ, np.diag([scale, scale, scale, 1]) @ AFFINE), tmp_path / "a.nii")
    with pytest.raises(FBPError, match="spacing"):
        read(tmp_path)


@pytest.mark.parametrize(("shape", "cause"), [((30000, 30000, 30000), "limit"), ((8, 8, 8, 2), "one 3-D volume")])
def test_size_is_refused_from_the_header_alone(tmp_path, shape, cause):
    header = nib.Nifti1Header()
    header.set_data_shape(shape)
    (tmp_path / "a.nii.gz").write_bytes(gzip.compress(header.binaryblock + bytes(300)))
    with pytest.raises(FBPError, match=cause):
        read(tmp_path)


def test_labels_must_be_whole_and_on_their_scans_grid(tmp_path):
    write_volume(like(np.full(HU.shape, 0.5), SCAN), tmp_path / "half.nii")
    with pytest.raises(FBPError, match="whole numbers"):
        read_labels(tmp_path / "half.nii")
    write_volume(sitk.Flip(SCAN, [True, False, False]) > 0, tmp_path / "flipped.nii")
    with pytest.raises(FBPError, match="grid"):
        read_labels(tmp_path / "flipped.nii", SCAN)


def test_every_scan_in_a_tree_gets_a_name_of_its_own(tmp_path):
    names = ["a_0000.nii.gz", "a.nii.gz", "A.nrrd", "x/a.nii.gz", "x_a.mha", "plans.nii", "b_0000.nii.gz", "c_0001.nii"]
    for name in names:
        write_volume(SCAN, tmp_path / name)
    for stray in ("notes.txt", "README", "._b_0000.nii.gz", "Thumbs.db", "b.json"):
        (tmp_path / stray).write_text("stray")
    (tmp_path / "x/loop").symlink_to(tmp_path)
    found = {case.name.casefold() for case in find_cases(tmp_path)}
    assert len(found) == len(names)
    assert {"b", "c_0001"} <= found
    assert "plans" not in found


def test_channels_are_joined_and_a_missing_one_is_named(tmp_path):
    for name in ("a_0000", "a_0001", "b_0001"):
        write_volume(SCAN, tmp_path / f"{name}.nii.gz")
    whole, partial = find_cases(tmp_path, channels=2)
    assert len(whole.read()) == 2
    with pytest.raises(FBPError, match="needs 2 channels"):
        partial.read()
