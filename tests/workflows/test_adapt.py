import json
from unittest.mock import Mock

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

import nnunet_fbp
from nnunet_fbp.adaptation.measuring import measure_scan
from nnunet_fbp.cli.main import main
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.grid import Grid
from tests.support.bodies import array, scanned
from tests.support.commands import is_picture
from tests.support.dicom import write_series, write_slices


def test_profile_compare_and_adapt(run, sites, tmp_path):
    assert run("profile a -o a.json").startswith("2 scans: sharper")
    forth, back = (json.loads(run(f"compare {pair} --json"))["sigma_mm"] for pair in ("a.json b.nii.gz", "b.nii.gz a"))
    assert forth == pytest.approx(-back, abs=0.03)
    assert forth > 0.5
    assert "Smoothing" in run("compare a b.nii.gz --plot both.png")
    assert "same kernel" in run("compare soft soft --plot none.png")
    assert is_picture("both.png")

    lines = run("adapt a --reference b.nii.gz -o out --filter gaussian").splitlines()
    assert lines[0].split(": ")[1] == lines[1].split(": ")[1]  # one pooled fit
    assert "gaussian" in lines[0]
    assert np.array_equal(array(sitk.ReadImage("out/2.nii.gz")), array(scanned("hamming", 0)))
    run("adapt a/0.nii.gz --reference b.nii.gz -o one.nrrd")
    assert np.array_equal(
        array(sitk.ReadImage("one.nrrd")), array(nnunet_fbp.adapt(sitk.ReadImage("a/0.nii.gz"), "b.nii.gz"))
    )


def test_series_picks_among_dicom_series_and_notes_on_reading_are_told(run, tmp_path, capsys):
    write_series(tmp_path / "dicom", [0, 3, 6, 9])
    write_series(tmp_path / "dicom", [0, 3, 9], prefix="uneven", SeriesNumber=5)
    assert run("profile dicom --series 2").startswith("1 scan")
    assert main("adapt dicom --series 5 --reference soft -o one.nii.gz".split()) == 0
    printed = capsys.readouterr()
    assert "(series 5) -> one.nii.gz" in printed.out
    assert "interpolated" in printed.err


def test_the_picture_of_a_comparison_shows_the_chosen_series(run, tmp_path, monkeypatch):
    write_series(tmp_path / "dicom", [0, 3, 6, 9])
    write_series(tmp_path / "dicom", [0, 3, 6, 9, 12], prefix="other", SeriesNumber=5)
    measurement = measure_scan(scanned("hamming"))  # Both series have one kernel.
    for module in ("adaptation.measuring", "workflows.adapt"):
        monkeypatch.setattr(f"nnunet_fbp.{module}.measure_scan", lambda *_: measurement)
    monkeypatch.setattr("nnunet_fbp.evaluation.kernel_pictures.draw_comparison", draw := Mock())
    for series, slices in ((2, 4), (5, 5)):
        run(f"compare dicom soft --series {series} --plot a.png")
        assert draw.call_args.args[3][0].GetDepth() == slices


def test_too_little_air_leaves_the_skin_to_show_the_kernel(run, sites):
    little, much = (run(f"adapt a/0.nii.gz --reference b.nii.gz -o x.nii --air-voxels {n}") for n in (125, 125_000))
    assert "only edges" in little
    assert "smoothed" in much
    assert "edges" not in much


def test_a_derived_series_reads_as_the_adapted_scan_and_names_its_source(run, sites, tmp_path):
    scan = scanned("edge-enhancing")
    write_slices(tmp_path / "ct", scan, range(6), ConvolutionKernel="LUNG", PixelPaddingValue=0)
    for _ in range(2):
        run("adapt ct --reference b.nii.gz --dicom -o out")
    run("adapt ct --reference b.nii.gz -o volume.nii.gz")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["ct", "ct.json"]
    derived = find_cases("out")[0].read()[0].image
    assert np.array_equal(array(derived), array(sitk.ReadImage("volume.nii.gz")))
    assert Grid.of(derived).matches(Grid.of(scan))
    sources = {file.SOPInstanceUID: file for file in map(pydicom.dcmread, (tmp_path / "ct").iterdir())}
    files = list(map(pydicom.dcmread, (tmp_path / "out/ct").iterdir()))
    assert len({file.SOPInstanceUID for file in files} - sources.keys()) == 6
    for file in files:
        source = sources[file.SourceImageSequence[0].ReferencedSOPInstanceUID]
        for tag in ("PatientID", "StudyInstanceUID", "FrameOfReferenceUID", "ImagePositionPatient"):
            assert file.get(tag) == source.get(tag)
        assert files[0].SeriesInstanceUID == file.SeriesInstanceUID != source.SeriesInstanceUID
        assert (file.ImageType[0], file.DerivationDescription[:8]) == ("DERIVED", "smoothed")
    record = (tmp_path / "out/ct.json").read_text()
    assert json.loads(record)["adaptation"]["kernel_name"] == "LUNG"
    assert "Secret" not in record
