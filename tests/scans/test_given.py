"""What people type first."""

import json
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk

import nnunet_fbp
from nnunet_fbp.scans.volumes import write_volume
from tests.support.bodies import array, scanned, small_scan
from tests.support.dicom import write_slices
from tests.support.models import stock_model


@pytest.mark.parametrize("function", ["predict", "adapt"])
def test_each_kind_of_scan_gives_the_same_result_in_its_own_kind(tmp_path, function):
    scan = sitk.Clamp(scanned("edge-enhancing", pixel_mm=0.875), sitk.sitkInt16, -1024, 3071)
    predictor = nnunet_fbp.Predictor(stock_model(tmp_path / "model", reader="SimpleITKIOWithReorient"))
    apply = predictor.predict if function == "predict" else lambda given: nnunet_fbp.adapt(given, "starter")
    write_volume(scan, path := tmp_path / "scan.nii.gz")
    write_slices(tmp_path / "series", scan, range(scan.GetDepth()))
    expected, image = array(apply(scan)), nib.load(path)
    assert expected.std() > 0
    assert not np.array_equal(expected, array(scan))
    for given in (path, str(path), tmp_path / "series"):
        assert np.array_equal(array(apply(given)), expected)
    result, (values, affine) = apply(image), apply((np.asarray(image.dataobj), image.affine))
    assert np.array_equal(result.get_fdata(), expected.T)
    assert np.array_equal(values, expected.T)
    assert np.array_equal([result.affine, affine], [image.affine] * 2)
    assert nnunet_fbp.compare(image, (values, affine) if function == "adapt" else "soft").sigma_mm > 0
    with pytest.raises(nnunet_fbp.FBPError, match="with its affine"):
        apply(values)


def test_one_scan_may_go_to_a_file(run, tmp_path):
    write_volume(small_scan(), Path("in/a.nii.gz"))
    line = f"predict -i in -m {stock_model(tmp_path / 'model')} -o"
    run(line, "folder")
    for _ in range(2):
        run(line, "one/seg.nii.gz", "--report")
    assert sorted(path.name for path in Path("one").iterdir()) == ["report.html", "seg.json", "seg.nii.gz"]
    assert np.array_equal(*(array(sitk.ReadImage(path)) for path in ("one/seg.nii.gz", "folder/a.nii.gz")))
    assert "second" in Path("one/report.html").read_text()
    write_volume(small_scan(), Path("in/b.nii.gz"))
    assert "must be a folder" in run(line, "two.nii.gz", status=1)


def test_a_model_may_be_the_reference_but_does_not_lend_its_orientation(run, tmp_path):
    write_volume(scanned("edge-enhancing"), Path("scan.nii.gz"))
    run("export -m starter -o plain")
    fits = [json.loads(run(f"compare scan.nii.gz {model} --json")) for model in ("starter", "plain")]
    assert fits[0] == fits[1]
    assert fits[0]["sigma_mm"] > 0
    stock = stock_model(tmp_path / "stock")
    assert nnunet_fbp.Predictor(stock, adapt=True, reference="starter").configuration.orientation is None
    assert "does not record its kernel" in run(f"compare scan.nii.gz {stock}", status=1)
