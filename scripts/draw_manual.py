"""Draw the manual's two pictures from the real pairs. The report's needs Chromium."""

import shutil
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import SimpleITK as sitk
from common import PAIRS, parser, read_pair, run_parts
from matplotlib.figure import Figure
from selenium import webdriver

import nnunet_fbp
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.workflows.workspace import Workspace

DOCS = Path(__file__).parents[1] / "docs"


def adapted(args: Namespace) -> None:
    sharp, soft, labels = read_pair(args.data, "philips")
    scans = {
        "Sharp kernel": sharp,
        "The same, adapted": nnunet_fbp.adapt(sharp, args.data / "pairs/siemens/soft.nii.gz"),
        "The scanner's own soft kernel": soft,
    }
    lungs = np.isin(sitk.GetArrayViewFromImage(labels), (1, 2))
    number = lungs.sum((1, 2)).argmax()
    rows, columns = (slice(side.min() - 20, side.max() + 20) for side in np.nonzero(lungs[number]))
    figure = Figure((12, 3.7), layout="constrained")
    for axes, (title, scan) in zip(figure.subplots(1, 3), scans.items(), strict=True):
        hu = sitk.GetArrayViewFromImage(scan)
        axes.imshow(hu[number, rows, columns], "gray", vmin=-1050, vmax=250)
        axes.imshow(np.where(lungs & (hu < -950), 1, np.nan)[number, rows, columns], "autumn", interpolation="nearest")
        axes.set(title=title, xticks=[], yticks=[])
        axes.set_xlabel(f"Emphysema score (red): {np.mean(hu[lungs] < -950):.1%}", size=12)
    figure.savefig(DOCS / "adapted.png", dpi=90)


def report(args: Namespace) -> None:
    """One scan's header is mirrored, so that the report has a reason to show."""
    workspace = Workspace((args.work / "pictures").resolve())
    shutil.rmtree(workspace.folder, ignore_errors=True)
    for name in PAIRS:
        for kind, scan in zip(("sharp", "soft"), read_pair(args.data, name), strict=False):
            if (name, kind) == ("philips", "sharp"):
                scan = sitk.Image(scan)
                scan.SetDirection((-1, 0, 0, 0, 1, 0, 0, 0, 1))
            write_volume(scan, workspace.folder / f"scans/{name}_{kind}.nii.gz")
    scans, output = workspace.folder / "scans", workspace.folder / "out"
    workspace.run("nnunet-fbp", "predict", "-i", scans, "-o", output, "-m", "starter", "--adapt", "--report")
    options = webdriver.ChromeOptions()
    for flag in ("headless", "no-sandbox", "hide-scrollbars", "disable-background-networking", "window-size=1400,1000"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get((output / "report.html").as_uri())
        time.sleep(2)
        browser.save_screenshot(DOCS / "report.png")


if __name__ == "__main__":
    run_parts(parser(__doc__), adapted, report)
