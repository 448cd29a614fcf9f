import shutil

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom.uid import EnhancedCTImageStorage, generate_uid

import nnunet_fbp
from nnunet_fbp import FBPError
from nnunet_fbp.model.labels import Labels
from nnunet_fbp.model.terminology import segments_of
from nnunet_fbp.scans.dicom.segmentation import write_dicom_seg
from nnunet_fbp.scans.finding import find_cases
from nnunet_fbp.scans.scan import Remarks
from tests.support.bodies import array, like
from tests.support.dicom import AXIAL, error_hu, points_of, scene, write_series

EVEN = np.arange(0, 24, 3.0)
LONG, UID = np.arange(-30, 30, 3.0), generate_uid()
TILTED = 1, 0, 0, 0, np.cos(0.4), -np.sin(0.4)


def assert_placed(case, offset=0):
    scan = case.read()[0]
    assert error_hu(scan.image, array(scan.image), offset) < 4
    axes = np.reshape(scan.image.GetDirection(), (3, 3))
    assert axes.T @ axes == pytest.approx(np.eye(3), abs=1e-5)
    return scan


@pytest.mark.parametrize(
    ("heights", "cosines", "note"),
    [
        (EVEN, AXIAL, None),
        (EVEN[::-1], (-1, 0, 0, 0, 1, 0), None),
        (EVEN, (-1, 0, 0, 0, -1, 0), None),
        (EVEN, TILTED, "tilted"),
        (np.delete(EVEN, [3, 4]), AXIAL, "interpolated"),
        ([0, 2, 4, 5, 12, 19], TILTED, "interpolated"),
    ],
    ids=["plain", "feet first", "prone", "tilt", "missing slices", "tilt and uneven"],
)
def test_each_voxel_lies_where_the_scene_has_it(tmp_path, heights, cosines, note):
    [case] = find_cases(write_series(tmp_path, heights, cosines))
    notes = " ".join(assert_placed(case).remarks.notes)
    assert note in notes if note else not notes


@pytest.mark.parametrize("seed", range(8))
def test_random_tilts_and_gaps_are_placed(tmp_path, seed):
    rng = np.random.default_rng(seed)
    angle = rng.uniform(-0.5, 0.5)
    cosines = np.array([1, 0, 0, 0, np.cos(angle), np.sin(angle)]) * np.repeat(rng.choice([-1, 1], 2), 3)
    assert_placed(*find_cases(write_series(tmp_path, rng.permutation(rng.uniform(1, 5, 8).cumsum()), cosines)))


@pytest.mark.parametrize(
    ("shift_mm", "tags"), [(0, [{}, {}]), (1.3, [{"AcquisitionNumber": 1}, {"AcquisitionNumber": 2}])]
)
def test_phases_under_one_series_id_are_cases_of_their_own(tmp_path, shift_mm, tags):
    uid = generate_uid()
    write_series(tmp_path, EVEN, SeriesInstanceUID=uid, **tags[0])
    write_series(tmp_path, EVEN + shift_mm, first_instance=20, offset_hu=100, SeriesInstanceUID=uid, **tags[1])
    first, second = sorted(find_cases(tmp_path), key=lambda case: case.sources[0].slices[0].instance)
    assert_placed(first)
    assert_placed(second, offset=100)


def test_steps_of_one_acquisition_and_copied_files_stay_one_case(tmp_path):
    uid = generate_uid()
    write_series(tmp_path / "a", EVEN[:4], SeriesInstanceUID=uid, AcquisitionNumber=1)
    write_series(tmp_path / "a", EVEN[4:], first_instance=5, SeriesInstanceUID=uid, AcquisitionNumber=2)
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    [case] = find_cases(tmp_path)
    assert assert_placed(case).image.GetDepth() == len(EVEN)


def test_slices_that_cannot_be_told_apart_are_refused_and_not_stacked(tmp_path):
    write_series(tmp_path, EVEN, SeriesInstanceUID=UID)
    [case] = find_cases(write_series(tmp_path, [3], first_instance=20, offset_hu=50, SeriesInstanceUID=UID))
    with pytest.raises(FBPError, match="same position"):
        case.read()


def write_each(folder, heights, first_instance=1, **tags):
    """Write a series whose tags are functions of the slice's number."""
    for n, height in enumerate(heights):
        own = {tag: value(n) if callable(value) else value for tag, value in tags.items()}
        write_series(folder, [height], first_instance=first_instance + n, SeriesInstanceUID=UID, **own)
    return folder


VARYING = {
    "heart rate": {"ImageComments": lambda n: f"{70 + n // 5 % 2} bpm"},
    "alternating": {"AcquisitionNumber": lambda n: n % 2},
    "alternating and overlapping": {"AcquisitionNumber": lambda n: n % 3, "SliceThickness": 10},
    "alternating and unnumbered": {"AcquisitionNumber": lambda n: n % 2, "InstanceNumber": None},
    "one for each slice": {"AcquisitionNumber": lambda n: n},
    "random": {"KVP": lambda n: 100 + 20 * (n * n % 7 > 2)},
}


@pytest.mark.parametrize("tags", VARYING.values(), ids=VARYING)
def test_a_tag_that_varies_from_slice_to_slice_makes_no_phases(tmp_path, tags):
    [case] = find_cases(write_each(tmp_path, LONG, **tags))
    assert (assert_placed(case).image.GetDepth(), case.read()[0].remarks) == (len(LONG), Remarks())


@pytest.mark.parametrize("kind", [kind for kind in VARYING if "unnumbered" not in kind])
def test_true_phases_are_found_despite_a_tag_that_varies(tmp_path, kind):
    write_each(tmp_path, LONG, **VARYING[kind])
    later = {tag: (lambda n, f=f: f(n + 23)) if callable(f) else f for tag, f in VARYING[kind].items()}
    write_each(tmp_path, LONG, first_instance=100, offset_hu=100, **later)
    first, second = sorted(find_cases(tmp_path), key=lambda case: case.sources[0].slices[0].instance)
    assert [assert_placed(*pair).image.GetDepth() for pair in ((first, 0), (second, 100))] == [len(LONG)] * 2


@pytest.mark.parametrize(("tags", "offset_hu"), [({"AcquisitionNumber": 2}, 2), ({"AcquisitionNumber": 1}, 0)])
def test_steps_that_overlap_and_slices_sent_twice_give_one_volume(tmp_path, tags, offset_hu):
    write_each(tmp_path, LONG[:12], AcquisitionNumber=1)
    [case] = find_cases(write_each(tmp_path, LONG[9:], 50, offset_hu=offset_hu, **tags))
    scan = assert_placed(case)
    assert (scan.image.GetDepth(), scan.remarks.warnings) == (len(LONG), ())


def edit_each(folder, change):
    for path in folder.iterdir():
        change(file := pydicom.dcmread(path))
        file.save_as(path)
    return folder


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("kind", ["MONOCHROME1", "padding", "range", "signed", "padding that tissue has too"])
def test_the_way_that_pixels_are_stored_changes_no_hu(tmp_path, kind, is_compressed):
    def change(file):
        pixels, corner = file.pixel_array.astype(np.int16 if kind == "signed" else np.uint16), np.s_[:4, :4]
        if kind == "MONOCHROME1":
            file.PhotometricInterpretation = kind
        else:
            value = 1024 if "tissue" in kind else 4095
            pixels[corner] = value - 5 * (kind == "range")
            file.set_pixel_data(pixels, "MONOCHROME2", 16)
            file.add_new("PixelPaddingValue", "US", value)
            file.add_new("PixelPaddingRangeLimit", "US", value - 10 * (kind == "range"))
        if is_compressed:
            file.compress(pydicom.uid.RLELossless)

    expected = array(find_cases(write_series(tmp_path, EVEN))[0].read()[0].image)
    found = array(find_cases(edit_each(tmp_path, change))[0].read()[0].image)
    assert np.array_equal(found.clip(-1000), expected)


def units(code):
    item, unit = pydicom.Dataset(), pydicom.Dataset()
    unit.CodeValue, item.MeasurementUnitsCodeSequence = code, [unit]
    return [item]


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"RescaleType": "MGML"}, "maps in MGML"),
        ({"RealWorldValueMappingSequence": units("mg/cm3")}, "maps in mg/cm3"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "MAT_SPECIFIC"]}, "MAT_SPECIFIC"),
        ({"ImageType": ["DERIVED", "SECONDARY", "PERFUSION"]}, "PERFUSION"),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "CT_SOM5 MIP"], "SliceThickness": 10}, "MIP"),
        ({"ImageType": ["DERIVED", "SECONDARY"], "SeriesDescription": "Lung MIP", "SliceThickness": 8}, "MIP"),
        ({"RescaleType": "HU", "RealWorldValueMappingSequence": units("[hnsf'U]")}, None),
        ({"ImageType": ["DERIVED", "PRIMARY", "AXIAL", "VMI"], "RescaleType": "US"}, None),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "PERFUSION"]}, None),
    ],
)
def test_images_that_are_not_plain_hu_are_skipped_with_the_reason(tmp_path, tags, reason):
    write_series(tmp_path, EVEN, **tags)
    if reason:
        with pytest.raises(FBPError, match=f"Skipped 8 DICOM images.*{reason}"):
            find_cases(tmp_path)
    else:
        assert assert_placed(*find_cases(tmp_path)).remarks == Remarks()


@pytest.mark.parametrize("content", [b"", bytes(500)])
def test_an_empty_slice_is_a_reason_to_check_and_a_lock_file_is_not(tmp_path, content):
    [case] = find_cases(write_series(tmp_path, EVEN))
    for name in ("LOCKFILE", "notes1.txt"):
        (tmp_path / name).touch()
    assert not find_cases(tmp_path)[0].read()[0].remarks.warnings
    case.paths[-1].write_bytes(content)
    assert "empty or damaged" in find_cases(tmp_path)[0].read()[0].remarks.warnings[0]


def test_a_tree_yields_its_axial_ct_series_with_stable_names(tmp_path):
    root = tmp_path / "export"
    write_series(root / "one", EVEN, ConvolutionKernel="B30f")
    write_series(
        root / "one", EVEN, prefix="s", SeriesNumber=3, ConvolutionKernel="B70f", SeriesDescription="Lung window"
    )
    write_series(root / "one", [0], prefix="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(root / "one", [0], prefix="dose", Modality="SR")
    write_series(root / "one", [0], (1, 0, 0, 0, 0, -1), prefix="coronal")
    for patient in ("two", "three"):
        write_series(root / patient / "ct", EVEN, SeriesInstanceUID="", StudyInstanceUID="")
    cases = find_cases(root)
    assert [case.name[:5] for case in cases] == ["one_2", "one_3", "three", "two_c"]
    for wanted in ("3", "b70", "lung", cases[1].sources[0].uid):
        assert [case.name for case in find_cases(root, series=[wanted])] == [cases[1].name]
    assert cases[1].sources[0].manifest()["files"][0].startswith(str(root / "one/s"))
    assert [case.name for case in find_cases(root.rename(tmp_path / "moved"))] == [case.name for case in cases]


@pytest.mark.parametrize("length", [600, 3000])
def test_a_truncated_slice_is_a_failure(tmp_path, length):
    victim = sorted(write_series(tmp_path, EVEN).iterdir())[3]
    victim.write_bytes(victim.read_bytes()[:length])
    with pytest.raises(FBPError, match=f"{victim.name}.*truncated"):
        [case.read() for case in find_cases(tmp_path)]


def test_an_enhanced_file_of_many_frames_is_placed(tmp_path):
    files = [pydicom.dcmread(path) for path in write_series(tmp_path / "classic", EVEN).iterdir()]

    def macros(**groups):
        item = pydicom.Dataset()
        for name, tags in groups.items():
            setattr(item, name, [pydicom.Dataset()])
            getattr(item, name)[0].update(tags)
        return item

    file, frames = files[0], np.array([file.pixel_array for file in files])
    file.PerFrameFunctionalGroupsSequence = [
        macros(
            PlanePositionSequence={"ImagePositionPatient": f.ImagePositionPatient},
            PixelValueTransformationSequence={"RescaleIntercept": -1024 - 100 * n, "RescaleSlope": 0.5 ** (n % 3)},
        )
        for n, f in enumerate(files)
    ]
    frames = np.uint16([(frame + 100 * n) * 2 ** (n % 3) for n, frame in enumerate(frames)])
    file.ConvolutionKernel = "FC08"
    del file.RescaleIntercept, file.RescaleSlope
    shared = {
        "PlaneOrientationSequence": ["ImageOrientationPatient"],
        "PixelMeasuresSequence": ["PixelSpacing", "SliceThickness"],
        "CTReconstructionSequence": ["ConvolutionKernel"],
    }
    file.SharedFunctionalGroupsSequence = [
        macros(**{k: {t: file.pop(t).value for t in tags} for k, tags in shared.items()})
    ]
    del file.ImagePositionPatient
    file.SOPClassUID = file.file_meta.MediaStorageSOPClassUID = EnhancedCTImageStorage
    file.set_pixel_data(frames, "MONOCHROME2", 16)
    file.save_as(tmp_path / "enhanced.dcm")
    assert_placed(*find_cases(tmp_path / "enhanced.dcm", series=["fc08"]))


@pytest.mark.parametrize("cosines", [AXIAL, TILTED])
def test_dicom_seg_refers_to_its_sources_and_reads_back_with_gdcm(tmp_path, cosines):
    [case] = find_cases(write_series(tmp_path / "in", EVEN, cosines))
    scan = case.read()[0].image
    x, y, _ = np.moveaxis(points_of(scan), -1, 0)
    labels = np.where(np.hypot(x, y) < 25, np.where(scene(points_of(scan)) > 50, 7, 3), 0).astype(np.uint8)
    write_dicom_seg(
        like(labels, scan),
        segments_of(Labels.from_dataset({"labels": {"low": 3, "high": 7, "absent": 9}})),
        case.sources[0],
        tmp_path / "seg.dcm",
    )

    header, frames = pydicom.dcmread(tmp_path / "seg.dcm"), array(sitk.ReadImage(tmp_path / "seg.dcm")) > 0
    sources = {file.SOPInstanceUID: file for file in map(pydicom.dcmread, case.sources[0].paths)}
    assert [segment.SegmentLabel for segment in header.SegmentSequence] == ["low", "high", "absent"]
    assert frames.sum() == pytest.approx(np.count_nonzero(labels), rel=0.03)
    for frame, groups in zip(frames, header.PerFrameFunctionalGroupsSequence, strict=True):
        source = sources[groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID]
        hu = source.pixel_array[frame] - 1024.0
        is_high = groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber == 2
        assert hu.min() > 47 if is_high else -200 < hu.min() <= hu.max() < 53


@pytest.mark.parametrize("name", ["feet_first", "jpeg2000_series"])
def test_real_plain_series_equal_itks_reading(data, name):
    expected = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(data / "dicom" / name)))
    [case] = find_cases(data / "dicom" / name)
    found = case.read()[0].image
    assert np.array_equal(array(found), array(expected))
    assert points_of(found) == pytest.approx(points_of(expected), abs=1e-3)


@pytest.mark.parametrize("name", ["gantry_tilt", "tilt_and_uneven_spacing"])
def test_real_tilted_series_hold_their_end_slices_in_place(data, name):
    [case] = find_cases(data / "dicom" / name)
    volume = case.read()[0].image
    for item in (case.sources[0].slices[0], case.sources[0].slices[-1]):
        plane = sitk.ReadImage(item.path)
        head = array(plane) > -500
        assert np.median(np.abs(array(sitk.Resample(volume, plane)) - array(plane))[head]) < 4


def test_real_kernels_in_one_folder_are_named_groups(data):
    assert {group.name for group in nnunet_fbp.profile(data / "dicom/two_kernels_one_folder").groups} == {
        "B40f",
        "B70f",
    }
