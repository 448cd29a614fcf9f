"""The report, as a browser shows it."""

import io
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk
from PIL import Image
from selenium import webdriver
from selenium.webdriver.support.select import Select

import nnunet_fbp
from nnunet_fbp._support.files import read_csv, write_json
from nnunet_fbp.cli import predict
from nnunet_fbp.cli.main import main
from nnunet_fbp.evaluation.pictures import colour_of
from nnunet_fbp.evaluation.report.cards import make_card
from nnunet_fbp.evaluation.report.notes import outlying_volumes, record_notes
from nnunet_fbp.evaluation.report.thumbnails import Planes
from nnunet_fbp.evaluation.runs import Run
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.phantom import LABELS
from tests.support.bodies import ORIENTATIONS, array, image, like, scanned, small_scan, torso
from tests.support.dicom import write_series
from tests.support.models import stock_model

MARKUP = "<img src=x onerror=alert(1)>&amp;"


@pytest.fixture(scope="module")
def browser():
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("no chromedriver")
    options = webdriver.ChromeOptions()
    quiet = "disable-background-networking", "disable-component-update", "disable-sync", "disable-quic", "no-first-run"
    for flag in ("headless", "disable-gpu", "window-size=1300,900", *quiet, *["no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


def shown(browser, selector):
    program = (
        "return [...document.querySelectorAll(arguments[0])].filter(e => e.checkVisibility()).map(e => e.textContent)"
    )
    return browser.execute_script(program, selector)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run without --adapt over a matching scan, a sharp one, a coarse one, a broken one and a DICOM series."""
    folder = tmp_path_factory.mktemp("run")
    for name, scan in (("a_soft", scanned("hamming")), ("sharp", scanned("edge-enhancing")), (MARKUP, small_scan())):
        write_volume(scan, folder / f"in/{name}.nii.gz")
    (folder / "in/broken.nii").write_text("no scan")
    write_series(folder / "in/series", [0, 3, 6, 9], PatientName="Secret^Name", PatientID="Secret")
    write_volume(scanned("hamming", 1), reference := folder / "reference.nii.gz")
    model = stock_model(folder / "model", labels={"background": 0, MARKUP: 1, "second": 2})
    flags = "-i", folder / "in", "-o", folder / "out", "-m", model, "--reference", reference, "--report"
    assert predict.main(list(map(str, flags))) == 1
    return folder


def test_scans_with_warnings_come_first_and_names_stay_text(browser, run):
    browser.get((run / "out/report.html").as_uri())
    names, warnings = shown(browser, "h3"), dict(zip(shown(browser, "h3"), shown(browser, "header"), strict=True))
    assert (names[0], len(names)) == ("broken", 5)
    assert "no NIfTI header" in warnings["broken"]
    assert "predict with --adapt" in warnings["sharp"]
    assert "no kernel could be measured" in warnings[MARKUP]
    assert f"{MARKUP} (cut)" in shown(browser, "td")
    assert all(
        source.startswith("data:") for source in browser.execute_script("return [...document.images].map(i => i.src)")
    )
    assert browser.get_log("browser") == []
    assert "Secret" not in browser.page_source

    browser.find_element("id", "warned").click()
    rows = read_csv(run / "out/summary.csv")
    assert set(shown(browser, "h3")) == {row["case"] for row in rows if row["verdict"] != "ok"}
    browser.find_element("id", "warned").click()
    browser.find_element("id", "search").send_keys("--ADAPT")
    assert shown(browser, "h3") == ["sharp"]


def test_a_thousand_scans_can_be_searched_and_only_those_in_view_are_drawn(browser, run, tmp_path, monkeypatch):
    card = make_card("sharp", {"": Run(run / "out")}, None, sitk.ReadImage(run / "in/sharp.nii.gz"), {}, None)
    monkeypatch.setattr(
        "nnunet_fbp.evaluation.report.page.make_card", lambda name, *_: replace(card, name=name, measurement=None)
    )
    for number in range(1000):
        (tmp_path / f"case{number:03}.nii.gz").touch()
    browser.get(nnunet_fbp.report(tmp_path).as_uri())
    drawn = "return [...document.images].filter(e => e.checkVisibility({contentVisibilityAuto: true})).length"
    assert shown(browser, "#count") == ["1000 of 1000 shown"]
    assert browser.execute_script(drawn) < 50
    browser.find_element("id", "search").send_keys("case987")
    assert shown(browser, "h3") == ["case987"]


def test_a_run_whose_scans_have_moved_is_still_shown(run, tmp_path):
    out = shutil.copytree(run / "out", tmp_path / "out")
    for path in out.glob("*.json"):
        path.write_text(path.read_text().replace(str(run), "/nowhere"))
    assert "image/jpeg" not in nnunet_fbp.report(out).read_text()
    assert nnunet_fbp.report(out, scans=run / "in").read_text().count("image/jpeg") == 4
    with pytest.raises(nnunet_fbp.FBPError, match=r"\.html"):
        nnunet_fbp.report(out, out / "sharp.nii.gz")


def test_an_evaluation_shows_each_methods_labels_and_what_the_prior_removed(browser, tmp_path):
    piece = {"label": "liver", "volume_ml": 12.0, "min_mm": [10, 10, 10], "max_mm": [40, 40, 40]}
    prior = {"applied": True, "correlation": [0.9], "removed_ml": {"liver": 12.0}, "removed_pieces": [piece]}
    record = {"format": "nnunet-fbp-record", "version": 1, "prior": prior, "adaptation": {"summary": "none"}}
    for i in range(3):
        scan, labels = torso(i, (24, 32, 32))
        write_volume(scan, tmp_path / f"scans/c{i}_0000.nii.gz")
        for folder, shift in (("labels", 0), ("poor", 2 + i), ("good", 1)):
            write_volume(like(np.roll(array(labels), shift, 2), labels), tmp_path / f"{folder}/c{i}.nii.gz")
        write_json(record, tmp_path / f"good/c{i}.json")
    write_json({"labels": LABELS}, tmp_path / "dataset.json")
    folders = [tmp_path / name for name in ("labels", "poor", "good")]
    assert main(list(map(str, ["evaluate", *folders, "-o", tmp_path / "out", "--scans", tmp_path / "scans"]))) == 0

    browser.get((tmp_path / "out/report.html").as_uri())
    means = json.loads((tmp_path / "out/evaluation.json").read_text())["means"]
    [row] = shown(browser, "tr.all")
    assert all(f"{m['mean']:.3f}" in row for m in means if (m["organ"], m["metric"]) == ("all", "dice"))
    assert shown(browser, "h3") == ["c2", "c1", "c0"]
    assert shown(browser, ".removed") == ["liver, 12.0 ml"] * 9
    view = browser.find_element("class name", "view")
    pixels = np.array(Image.open(io.BytesIO(view.screenshot_as_png)).convert("RGB")) / 255
    assert np.abs(pixels - colour_of(LABELS["liver"])).max(-1).min() < 0.1
    Select(browser.find_element("id", "method")).select_by_visible_text("poor")
    assert (shown(browser, ".removed"), len(shown(browser, ".labels"))) == ([], 3)
    browser.find_element("css selector", "[data-layer=labels]").click()
    assert shown(browser, ".labels") == []


@pytest.mark.parametrize("orientation", ORIENTATIONS[::7])
def test_planes_are_turned_as_a_radiologist_expects_and_boxes_frame_their_organ(orientation):
    values = np.zeros((40, 30, 50), np.uint8)
    values[28:36, 4:10, 35:45] = 1  # toward the head, the front and the patient's left
    planes = Planes.of(labels := sitk.DICOMOrient(image(values, (2.0, 2.0, 2.0)), orientation))
    strip = planes._strip(labels, outside=0, nearest=True)
    rectangles = planes.rectangles(np.array([[69.0, 7, 55], [89, 19, 71]]), cut_only=True)
    framed = np.zeros(strip.shape)
    for left, top, width, height in rectangles:
        framed[top : top + height, left : left + width] = 1
        assert top + height < len(strip) / 2
    assert np.count_nonzero(framed != strip) < 0.1 * strip.sum()
    assert rectangles[0][0] > planes.size[0] / 2
    assert rectangles[2][0] < strip.shape[1] - planes.size[1] / 2


def test_volumes_are_judged_by_a_cohort_that_is_large_enough():
    volumes = {f"c{i}": {"liver": 1400 + 40 * i} for i in range(12)} | {"small": {"liver": 400.0}}
    assert [case for case, _ in outlying_volumes(volumes)] == ["small"]
    assert not list(outlying_volumes({name: volumes[name] for name in ("c0", "c1", "small")}))


def test_remarks_on_the_filters_fit_are_no_notes():
    assert list(record_notes({"flags": ["thin", "tilted"], "adaptation": {"flags": ["thin"]}})) == ["tilted"]
