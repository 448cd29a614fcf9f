"""The report, as a browser shows it."""

import base64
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
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

import nnunet_fbp
from nnunet_fbp._support.files import read_csv, write_json
from nnunet_fbp.cli import predict
from nnunet_fbp.cli.main import main
from nnunet_fbp.evaluation.report.cards import Sources
from nnunet_fbp.evaluation.report.kernels import KernelView
from nnunet_fbp.evaluation.report.notes import outlying_volumes, record_notes
from nnunet_fbp.evaluation.report.slices import Slices
from nnunet_fbp.evaluation.runs import Run
from nnunet_fbp.model.terminology import colour_of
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


def visit(browser, address, name=None):
    """Open a page, and wait until it has drawn a scan."""
    browser.get("about:blank")
    browser.get(address)
    opened(browser, name)


def opened(browser, name=None):
    WebDriverWait(browser, 20, 0.05).until(lambda _: (found := shown(browser, "#name")) and name in (None, *found))


def press(browser, keys):
    webdriver.ActionChains(browser).send_keys(keys).perform()


def pixels(browser):
    address = browser.execute_script("return document.getElementById('slice').toDataURL()")
    return np.array(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB"), int)


def count_of(colour, picture, within=12):
    return np.count_nonzero(np.abs(picture - colour).max(-1) < within)


def slice_number(browser):
    return int(shown(browser, "#place")[0].split()[1]) - 1


def test_the_first_screen_counts_the_scans_and_names_stay_text(browser, run):
    visit(browser, (run / "out/report.html").as_uri())
    rows, names = read_csv(run / "out/summary.csv"), shown(browser, "#scans b")
    doubtful = [row["case"] for row in rows if row["verdict"] == "check"]
    assert shown(browser, "#totals") == [f"5 scans: {len(doubtful)} to check, 1 failed, {4 - len(doubtful)} ok."]
    assert (names[0], MARKUP in names, MARKUP in shown(browser, "td")) == ("broken", True, True)
    assert "no NIfTI header" in shown(browser, "#scans small")[0]
    assert "Secret" not in browser.page_source
    browser.find_element("id", "doubtful").click()
    assert set(shown(browser, "#scans b")) == {"broken", *doubtful}
    browser.find_element("id", "doubtful").click()
    browser.find_element("id", "search").send_keys("--ADAPT")
    opened(browser, "sharp")
    assert shown(browser, "#scans b") == ["sharp"]
    assert "was not filtered" in shown(browser, "#kernel")[0]
    assert shown(browser, "figcaption") == ["As scanned", "Filtered"]
    assert browser.get_log("browser") == []


def test_decisions_from_the_keyboard_survive_a_reload_and_are_saved(browser, run, tmp_path):
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", {"behavior": "allow", "downloadPath": str(tmp_path)})
    visit(browser, (run / "out/report.html").as_uri())
    first, second, third = shown(browser, "#scans b")[1:4]
    press(browser, "a")
    opened(browser, second)
    press(browser, "r")
    opened(browser, third)
    visit(browser, browser.current_url, third)
    browser.find_element("id", "save").click()
    WebDriverWait(browser, 20, 0.05).until(lambda _: (tmp_path / "review.csv").exists())
    saved = {row["case"]: row["decision"] for row in read_csv(tmp_path / "review.csv")}
    assert (saved[first], saved[second], saved[third], len(saved), MARKUP in saved) == (
        "accepted",
        "rejected",
        "",
        5,
        True,
    )


def test_a_thousand_scans_can_be_searched_and_only_those_to_check_hold_every_slice(browser, run, tmp_path, monkeypatch):
    sources, scan = Sources({"": Run(run / "out")}, None, {}, None), sitk.ReadImage(run / "in/sharp.nii.gz")
    card, whole = replace(sources.card("sharp", scan, every_slice=False), kernel=KernelView()), []

    def copied(_, name, scan, every_slice):
        whole.extend([name] * every_slice)
        return replace(card, name=name)

    monkeypatch.setattr(Sources, "card", copied)
    for number in range(1000):
        (tmp_path / f"case{number:03}.nii.gz").touch()
    write_json({"format": "nnunet-fbp-record", "version": 1, "reasons": ["odd"]}, tmp_path / "case500.json")
    visit(browser, nnunet_fbp.report(tmp_path).as_uri())
    assert (shown(browser, "#count"), whole) == (["1000 of 1000 shown, 0 decided"], ["case500"])
    browser.find_element("id", "search").send_keys("case987")
    opened(browser, "case987")
    assert len(shown(browser, "#rows tr")) <= 301


def test_a_run_whose_scans_have_moved_is_still_shown(run, tmp_path):
    out = shutil.copytree(run / "out", tmp_path / "out")
    for path in out.glob("*.json"):
        path.write_text(path.read_text().replace(str(run), "/nowhere"))
    assert '"scan":"data' not in nnunet_fbp.report(out).read_text()
    assert nnunet_fbp.report(out, scans=run / "in").read_text().count('"scan":"data') == 4
    with pytest.raises(nnunet_fbp.FBPError, match=r"\.html"):
        nnunet_fbp.report(out, out / "sharp.nii.gz")


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    """An evaluation of a poor method, and of a good one that has doubts and an extra blob in slice 3 of c1."""
    folder = tmp_path_factory.mktemp("scores")
    for i in range(3):
        scan, labels = torso(i, (24, 32, 32))
        outline = [scan.TransformIndexToPhysicalPoint((x, y, 20)) for x, y in ((8, 8), (14, 8), (14, 14))]
        piece = {
            "label": "liver",
            "volume_ml": 120.0,
            "min_mm": outline[0],
            "max_mm": outline[2],
            "outline_mm": outline,
        }
        reasons = ["the network is unsure of spleen, whose quality is 0.50", "the prior removed 120 ml of liver"]
        record = {
            "format": "nnunet-fbp-record",
            "version": 1,
            "reasons": reasons * (i == 1),
            "prior": {"removed_pieces": [piece]},
        }
        write_volume(scan, folder / f"scans/c{i}_0000.nii.gz")
        for name, shift in (("labels", 0), ("poor", 2 + i), ("good", 0)):
            values = np.roll(array(labels), shift, 2)
            values[3, :4, :4] += np.uint8((name, i) == ("good", 1)) * LABELS["liver"]
            write_volume(like(values, labels), folder / f"{name}/c{i}.nii.gz")
        write_json(record, folder / f"good/c{i}.json")
    write_json({"labels": LABELS}, folder / "dataset.json")
    folders = [folder / name for name in ("labels", "poor", "good")]
    assert main(list(map(str, ["evaluate", *folders, "-o", folder / "out", "--scans", folder / "scans"]))) == 0
    return folder / "out"


def test_a_scan_opens_on_its_reason_and_each_reason_leads_to_its_place(browser, scores):
    visit(browser, (scores / "report.html").as_uri(), "c1")
    assert set(shown(browser, "#kinds li")) == {
        "1 scan: the network is unsure of an organ",
        "1 scan: the prior removed a piece of an organ",
    }
    assert shown(browser, "#organs .open td")[0] == "spleen"
    assert count_of(colour_of("spleen"), pixels(browser)) > 50
    browser.find_elements("css selector", "#reasons a")[1].click()
    WebDriverWait(browser, 5, 0.05).until(lambda _: slice_number(browser) == 20)
    assert "removed by the prior" in shown(browser, "#legend")[0]
    press(browser, Keys.ARROW_DOWN)
    assert (slice_number(browser), "removed" in shown(browser, "#legend")[0]) == (19, False)


def test_the_window_the_zoom_and_the_overlay_change_the_picture(browser, scores):
    visit(browser, (scores / "report.html").as_uri(), "c1")
    press(browser, "o")
    soft = pixels(browser)
    assert not np.ptp(soft, axis=-1).any()
    press(browser, "w")
    assert pixels(browser).mean() > soft.mean() + 20
    press(browser, "ww++")
    assert np.mean(pixels(browser) > 20) > np.mean(soft > 20) + 0.1


def test_reasons_and_differences_follow_the_method(browser, scores):
    visit(browser, f"{(scores / 'report.html').as_uri()}#scan=c1&method=good", "c1")
    Select(browser.find_element("id", "against")).select_by_visible_text("labels")
    assert slice_number(browser) == 3
    assert count_of(np.multiply((255, 60, 200), 210 / 255), pixels(browser)) > 50
    Select(browser.find_element("id", "method")).select_by_visible_text("poor")
    assert (shown(browser, "#reasons li"), shown(browser, "#kinds li")) == ([], [])
    assert shown(browser, "#scans b") == ["c2", "c1", "c0"]
    assert browser.current_url.endswith("#scan=c1&method=poor")


def test_the_table_sorts_and_leads_to_the_worst_organ(browser, scores):
    visit(browser, f"{(scores / 'report.html').as_uri()}#scan=c0&method=poor", "c0")
    content = json.loads((scores / "evaluation.json").read_text())
    assert all(
        f"{m['mean']:.3f}" in shown(browser, "tr.all")[0]
        for m in content["means"]
        if (m["organ"], m["metric"]) == ("all", "dice")
    )
    dices = {
        (r["case"], r["organ"]): r["dice"] for r in content["cases"] if r["method"] == "poor" and r["dice"] is not None
    }
    case, organ = shown(browser, "#rows td")[:2]
    assert dices[case, organ] == min(dices.values())
    browser.find_element("css selector", "#rows td").click()
    WebDriverWait(browser, 5, 0.05).until(lambda _: shown(browser, "#name, #organs .open td")[:2] == [case, organ])
    browser.find_element("xpath", "//table[@id='rows']//th[starts-with(., 'Dice')]").click()
    assert dices[tuple(shown(browser, "#rows td")[:2])] == pytest.approx(max(dices.values()), abs=1e-4)


def test_the_page_fits_a_phone_and_prints_without_its_controls(browser, scores):
    visit(browser, (scores / "report.html").as_uri())
    phone = {"width": 380, "height": 700, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", phone)
    width = browser.execute_script("return document.documentElement.scrollWidth")
    browser.execute_cdp_cmd("Emulation.clearDeviceMetricsOverride", {})
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": "print"})
    printed = shown(browser, "button, select"), len(shown(browser, "#slice, #scans li"))
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"media": ""})
    assert (width <= 380, printed) == (True, ([], 4))


@pytest.mark.parametrize("orientation", ORIENTATIONS[::7])
def test_slices_are_turned_as_a_radiologist_expects_and_points_fall_on_their_organ(orientation):
    values = np.zeros((40, 30, 50), np.uint8)
    values[28:36, 4:10, 35:45] = 1  # toward the head, the front and the patient's left
    slices = Slices.of([labels := sitk.DICOMOrient(image(values, (2.0, 2.0, 2.0)), orientation)], None)
    found = slices.labels(labels)
    centre = np.argwhere(found).mean(0) + 0.5
    assert (centre > np.divide(found.shape, 2)).tolist() == [True, False, True]
    assert slices.place([[79, 13, 63]])[0, ::-1] == pytest.approx(centre, abs=0.6)


def test_volumes_are_judged_by_a_cohort_that_is_large_enough():
    volumes = {f"c{i}": {"liver": 1400 + 40 * i} for i in range(12)} | {"small": {"liver": 400.0}}
    assert [case for case, _ in outlying_volumes(volumes)] == ["small"]
    assert not list(outlying_volumes({name: volumes[name] for name in ("c0", "c1", "small")}))


def test_remarks_on_the_filters_fit_are_no_notes():
    assert list(record_notes({"flags": ["thin", "tilted"], "adaptation": {"flags": ["thin"]}})) == ["tilted"]
