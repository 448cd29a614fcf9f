import shutil
import tempfile
import zipfile

import numpy as np
import pytest

from nnunet_fbp import FBPError
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.volumes import write_volume
from tests.support.bodies import array, small_scan
from tests.support.dicom import write_series
from tests.support.models import stock_model

HEIGHTS = np.arange(0, 24, 3.0)


def test_a_zip_is_read_as_the_folder_that_it_holds(tmp_path):
    write_series(tmp_path / "one/deep/er", HEIGHTS)
    write_series(tmp_path / "several/a", HEIGHTS)
    write_volume(small_scan(), tmp_path / "several/b.nii.gz")
    (tmp_path / "none").mkdir()
    (tmp_path / "none/letter.txt").write_text("no scan")
    for name in ("one", "several", "none"):
        shutil.make_archive(tmp_path / "zips/site" / name, "zip", tmp_path / name)
    cases, plain = find_cases(tmp_path / "zips"), find_cases(tmp_path / "one") + find_cases(tmp_path / "several")
    assert [case.name for case in cases] == ["site_one", "site_several_a", "site_several_b"]
    for case, expected in zip(cases, plain, strict=True):
        assert np.array_equal(array(case.read()[0].image), array(expected.read()[0].image))
    assert [case.name for case in find_cases(tmp_path / "zips/site/one.zip")] == ["one"]


def test_a_zipped_series_is_labelled_resumed_and_given_a_dicom_seg(run, tmp_path):
    shutil.make_archive("in/p1", "zip", write_series(tmp_path / "series", HEIGHTS))
    line = f"predict -i in -o out -m {stock_model(tmp_path / 'model')} --dicom-seg --report"
    run(line)
    run(line)
    written = (tmp_path / "out/p1.seg.dcm").stat().st_mtime_ns
    run(line, "--continue_prediction")
    assert (tmp_path / "out/p1.seg.dcm").stat().st_mtime_ns == written


def test_nothing_is_written_outside_a_temporary_folder_or_left_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(temporary := tmp_path / "a/b"))
    temporary.mkdir(parents=True)
    with zipfile.ZipFile(tmp_path / "p.zip", "w") as archive:
        for number, path in enumerate(write_series(tmp_path / "series", HEIGHTS).iterdir()):
            archive.writestr(f"{tmp_path}/a/{number}" if number % 2 else f"../../{number}", path.read_bytes())
    assert find_cases(tmp_path / "p.zip")[0].read()[0].image.GetDepth() == len(HEIGHTS)
    assert list((tmp_path / "a").rglob("*")) == [temporary]


@pytest.mark.parametrize("fault", ["_MOST_BYTES", "_MOST_FILES", "truncated"])
def test_a_zip_that_is_too_large_or_damaged_is_one_failed_case(tmp_path, monkeypatch, fault):
    path = tmp_path / shutil.make_archive(tmp_path / "p", "zip", write_series(tmp_path / "series", HEIGHTS))
    if fault == "truncated":
        path.write_bytes(path.read_bytes()[:-200])
    else:
        monkeypatch.setattr(f"nnunet_fbp.scans.archives.{fault}", 7)
    [case] = find_cases(path)
    with pytest.raises(FBPError, match="cannot be unpacked" if fault == "truncated" else "holds over"):
        case.read()
