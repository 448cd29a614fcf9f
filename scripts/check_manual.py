"""Run every command and Python example of the manual, with whatever nnunet-fbp is installed.

The scans are small cuts of the real ones, the models are stand-ins, and training is cut short.
"""

import os
import re
import shlex
import shutil
import sys
from argparse import Namespace
from pathlib import Path

import SimpleITK as sitk
from benchmark import totalsegmentator_home
from build_peers import TASKS, save_part
from common import DATASET, LABELS, labelled, parser, torso_folds

import nnunet_fbp
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.workflows.workspace import Workspace

ROOT = Path(__file__).resolve().parents[1]
PAGES = "tutorial recipes measuring evaluating predicting training reference".split()
SHORTER = {"--minutes 10": "--minutes 0.3", "localizer train": "localizer train --steps 2"}
GIVEN = """import pathlib, SimpleITK
files = [(case / "ct.nii.gz", case / "labels.nii.gz") for case in pathlib.Path("boxed").iterdir()]
pairs_of_scan_and_labels = [tuple(map(SimpleITK.ReadImage, pair)) for pair in files]
"""


def blocks(page: Path, language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def set_up(args: Namespace, workspace: Workspace) -> None:
    """Fill the working directory with all that the manual speaks of."""
    torsos, here = torso_folds(args.data)[1][:5], workspace.folder
    shutil.copytree(args.data / "dicom/two_kernels_one_folder", here / "scans/p0", copy_function=shutil.copyfile)
    for number, case in enumerate(torsos):
        shutil.copytree(case, here / f"boxed/{case.name}", copy_function=shutil.copyfile)
        if number < 2:
            write_volume(sitk.ReadImage(case / "ct.nii.gz")[:, :, 20:50], here / f"scans/p{number + 1}.nii.gz")
    for name, kind in (("sharp", "sharp"), ("soft", "soft"), ("scan", "sharp"), ("training_scans/a_0000", "soft")):
        write_volume(sitk.ReadImage(args.data / f"pairs/ge/{kind}.nii.gz")[:, :, 10:26], here / f"{name}.nii.gz")
    options = {"epochs": 1, "steps_per_epoch": 2, "spacing_mm": 8, "patch_size": 32, "features": 4}
    cases = {case.name: labelled(case / "ct.nii.gz") for case in torsos}
    cases["with_a_kernel"] = labelled(args.data / "pairs/siemens/soft.nii.gz")
    workspace.write_dataset(DATASET, cases, LABELS, options)
    workspace.run("nnunet-fbp", "export", "-m", "starter", "-o", "my_model")
    workspace.run("nnunet-fbp", "predict", "-i", "scans", "-o", "labels", "-m", "starter", "--no-prior")
    for number in range(len(TASKS)):
        save_part(here / "weights", number, (2,) * 6, None, spacing_mm=6)


def main(args: Namespace) -> None:
    args.data, workspace = args.data.resolve(), Workspace((args.work / "manual").resolve())
    shutil.rmtree(workspace.folder, ignore_errors=True)
    workspace.folder.mkdir(parents=True)
    os.chdir(workspace.folder)
    os.environ.update(totalsegmentator_home(workspace.folder, workspace.folder / "weights"))
    set_up(args, workspace)
    print("Running the package in", Path(nnunet_fbp.__file__).parent)
    for page in (*(ROOT / f"docs/{name}.md" for name in args.pages), ROOT / "README.md"):
        for line in "".join(blocks(page, "bash")).splitlines():
            if "venv" not in line:  # The package is installed already.
                print(f"{page.name}: {line}", flush=True)
                shortened = re.sub("|".join(SHORTER), lambda match: SHORTER[match[0]], line)
                workspace.run(*shlex.split(shortened, comments=True))
        if examples := [block for block in blocks(page, "python") if "SLURM" not in block]:
            workspace.run(sys.executable, "-c", GIVEN + "".join(examples))
    print("Every command ran.")


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--pages", nargs="+", choices=PAGES, default=PAGES)
    main(arguments.parse_args())
