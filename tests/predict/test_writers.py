"""The optional outputs, read back by other people's programs where those are installed."""

import json
import shutil
import subprocess

import highdicom as hd
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from matplotlib.path import Path as Outline
from scipy import ndimage

from nnunet_fbp import FBPError, Predictor, evaluate
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.model.parts import dataset_of
from nnunet_fbp.model.terminology import colour_of, segments_of
from nnunet_fbp.predict.folder import predict_folder
from nnunet_fbp.scans.dicom.contours import polygons
from nnunet_fbp.scans.dicom.segmentation import write_dicom_seg
from nnunet_fbp.scans.dicom.structure_set import write_structure_set
from nnunet_fbp.scans.finding import find_cases
from tests.support.bodies import array, like
from tests.support.dicom import write_series
from tests.support.models import stock_model

PLAIN = Labels.from_dataset({"labels": {"background": 0, "Left Kidney": 1, "liver": 2}})
REGIONS = Labels.from_dataset(
    {"labels": {"background": 0, "liver": [1, 2], "liver tumor": [2]}, "regions_class_order": [1, 2]}
)


def speckled(shape, seed):
    """Two labels with holes, islands in holes, and pieces that touch at corners."""
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1)
    return np.digitize(noise / noise.std(), [-0.4, 0.9]).astype(np.uint8)


def tool(*command):
    if not shutil.which(command[0]):
        pytest.skip(f"no {command[0]}")
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


@pytest.fixture
def series(tmp_path):
    write_series(tmp_path / "series", [0, 3, 6, 9, 12], PatientName="Müller^Jörg", SpecificCharacterSet="ISO_IR 100")
    [case] = find_cases(tmp_path / "series")
    scan = case.read()[0].image
    return case.sources[0], like(speckled(array(scan).shape, 0), scan)


@pytest.mark.parametrize("seed", range(5))
def test_polygons_enclose_exactly_the_pixels_of_a_mask(seed):
    mask = speckled((40, 50), seed) == 1
    centres = np.argwhere(np.ones_like(mask))[:, ::-1] + [1e-4, 2e-4]
    inside = sum(Outline(polygon).contains_points(centres).astype(int) for polygon in polygons(mask))
    assert np.array_equal(inside.reshape(mask.shape), mask)


@pytest.mark.parametrize("labels", [PLAIN, REGIONS], ids=["plain", "regions"])
def test_plastimatch_reads_a_structure_set_back_with_its_holes(series, labels, tmp_path):
    source, image = series
    write_structure_set(image, segments_of(labels), source, path := tmp_path / "rt/rtstruct.dcm")
    assert pydicom.dcmread(path).PatientName == "Müller^Jörg"
    sitk.WriteImage(image, grid := tmp_path / "grid.nrrd")
    tool(
        "plastimatch",
        "convert",
        "--input",
        path,
        "--fixed",
        grid,
        "--output-prefix",
        tmp_path / "back",
        "--prefix-format",
        "nrrd",
    )
    for name, values in labels.organs.items():
        found, mask = array(sitk.ReadImage(tmp_path / f"back/{name}.nrrd")) > 0, np.isin(array(image), values)
        assert 2 * np.sum(found & mask) / (found.sum() + mask.sum()) > 0.99


@pytest.mark.parametrize("labels", [PLAIN, REGIONS])
def test_dcmqi_reads_each_segment_back_with_its_name(series, labels, tmp_path):
    source, image = series
    write_dicom_seg(image, segments_of(labels), source, tmp_path / "seg.dcm")
    (back := tmp_path / "back").mkdir()
    assert not tool("segimage2itkimage", "--inputDICOM", tmp_path / "seg.dcm", "--outputDirectory", back).returncode
    segments = [own for [own] in json.loads((back / "meta.json").read_text())["segmentAttributes"]]
    assert [own["SegmentLabel"] for own in segments] == list(labels.organs)
    for own, values in zip(segments, labels.organs.values(), strict=True):
        found = sitk.Resample(
            sitk.ReadImage(back / f"{own['labelID']}.nrrd"), image, interpolator=sitk.sitkNearestNeighbor
        )
        assert np.array_equal(array(found) > 0, np.isin(array(image), values))


@pytest.mark.parametrize("write", [write_structure_set, write_dicom_seg])
def test_dciodvfy_finds_no_error(series, write, tmp_path):
    write(series[1], segments_of(PLAIN), series[0], tmp_path / "out.dcm")
    lines = tool("dciodvfy", tmp_path / "out.dcm").stderr.splitlines()
    assert {"Segmentation", "RTStructureSet"} & set(lines)
    assert [line for line in lines if line.startswith("Error")] == []


def test_a_dicom_seg_has_codes_sides_colours_and_overlapping_regions_without_a_thickness(series, tmp_path):
    source, image = series
    for path in source.paths:
        (header := pydicom.dcmread(path)).pop("SliceThickness", None)
        header.save_as(path)
    write_dicom_seg(image, segments_of(PLAIN), source, tmp_path / "plain.dcm")
    kidney = pydicom.dcmread(tmp_path / "plain.dcm").SegmentSequence[0]
    kind = kidney.SegmentedPropertyTypeCodeSequence[0]
    assert (kind.CodeValue, kind.SegmentedPropertyTypeModifierCodeSequence[0].CodeMeaning) == ("64033007", "Left")
    colour = hd.color.CIELabColor.from_dicom_value(kidney.RecommendedDisplayCIELabValue).to_rgb()
    assert colour == pytest.approx(colour_of("kidney_left"), abs=1)
    write_dicom_seg(image, segments_of(REGIONS), source, tmp_path / "regions.dcm")
    uids = [item.uid for item in source.slices]
    found = hd.seg.segread(tmp_path / "regions.dcm").get_pixels_by_source_instance(
        uids, assert_missing_frames_are_empty=True
    )
    assert np.array_equal(found, np.stack([array(image) > 0, array(image) == 2], -1))


@pytest.mark.parametrize("model", ["starter", "totalsegmentator"])
def test_every_label_of_the_known_models_has_a_code_of_its_own(model):
    segments = segments_of(Labels.from_dataset(dataset_of(model)))
    assert len({(own.kind, own.side) for own in segments if own.kind.meaning != "Tissue"}) == len(segments)
    assert all(bool(own.side) == ("left" in own.name or "right" in own.name) for own in segments)


def test_a_file_of_codes_overrules_the_names_or_is_refused(tmp_path):
    term = {"code": "RID58", "scheme": "RADLEX", "meaning": "Leber", "side": "right", "colour": "#010203"}
    (path := tmp_path / "codes.json").write_text(json.dumps({"Liver": term}), "utf-8-sig")
    liver = segments_of(PLAIN, path)[1]
    assert (liver.kind, liver.side.meaning, liver.colour) == (("RID58", "RADLEX", "Leber"), "Right", (1, 2, 3))
    for content, message in (({"lever": {}}, "names lever"), ({"liver": {"colour": "red"}}, "liver.colour")):
        path.write_text(json.dumps(content))
        with pytest.raises(FBPError, match=message):
            segments_of(PLAIN, path)


def test_the_extra_files_are_no_cases_stay_in_their_folder_and_keep_a_users_edits(series, tmp_path):
    model, out = stock_model(tmp_path / "model", labels={"background": 0, "liver": 1, '../"x"': 2}), tmp_path / "out"
    asked = {"rtstruct": True, "dicom_seg": True, "slicer": True, "masks": True}
    for _ in range(2):
        assert not predict_folder(Predictor(model), tmp_path / "series", out, **asked).unwritten
    labels, slicer = array(sitk.ReadImage(out / "series.nii.gz")), sitk.ReadImage(out / "series.seg.nrrd")
    masks = sorted((out / "series").iterdir())
    assert [path.name for path in masks] == ["%2E%2E%2F%22x%22.nii.gz", "liver.nii.gz"]
    assert np.array_equal(array(sitk.ReadImage(masks[1])), labels == 1)
    assert (slicer.GetMetaData("Segment0_Name"), slicer.GetMetaData("Segment1_LabelValue")) == ("liver", "2")
    assert '1 232 96 76 1 1 1 "liver"' in (out / "itksnap_labels.txt").read_text().splitlines()
    assert {row["case"] for row in evaluate(out, out).rows} == {"series"}
    slicer[0, 0, 0] = 7
    sitk.WriteImage(slicer, out / "series.seg.nrrd")
    with pytest.raises(FBPError, match="edited since"):
        predict_folder(Predictor(model), tmp_path / "series", out, **asked)
