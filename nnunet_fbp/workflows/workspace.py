"""A folder in which nnU-Net's commands run without the user's own variables and datasets."""

import os
import subprocess
import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import Json, write_json
from nnunet_fbp._support.threads import thread_map
from nnunet_fbp.scans.volumes import write_volume
from nnunet_fbp.simulation.sites import Labelled


@dataclass(frozen=True)
class Workspace:
    """A folder with nnU-Net's three roots in it, and the commands run against them."""

    folder: Path

    @property
    def environment(self) -> dict[str, str]:
        """The environment in which nnU-Net's commands use this folder."""
        roots = {f"nnUNet_{name}": str(self.folder.resolve() / name) for name in ("raw", "preprocessed", "results")}
        return (
            os.environ | roots | {"PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])}
        )

    def model(self, dataset: str, plans: str = "nnUNetPlans") -> Path:
        """Return the folder that FBPTrainer trains into."""
        return self.folder / "results" / dataset / f"FBPTrainer__{plans}__3d_fullres"

    def write_dataset(
        self,
        name: str,
        cases: Mapping[str, Labelled],
        labels: Mapping[str, int],
        options: Json,
        test: Mapping[str, Labelled] | None = None,
    ) -> Path:
        """Write a dataset of one CT channel, and return its folder."""
        folder = self.folder / "raw" / name
        files = []
        for part, members in (("Tr", cases), ("Ts", test or {})):
            for case, (scan, truth) in members.items():
                files += [(scan, f"images{part}/{case}_0000.nii.gz"), (truth, f"labels{part}/{case}.nii.gz")]
        thread_map(lambda file: write_volume(file[0], folder / file[1]), files)
        description = {"channel_names": {"0": "CT"}, "labels": {"background": 0, **labels}, "numTraining": len(cases)}
        write_json(description | {"file_ending": ".nii.gz", "fbp": options}, folder / "dataset.json")
        return folder

    def run(self, *command: object) -> str:
        """Run a command, and return its output, which is also added to commands.log."""
        log = self.folder / "commands.log"
        self.folder.mkdir(parents=True, exist_ok=True)
        with log.open("a+b") as file:
            start = file.tell()
            if subprocess.run(list(map(str, command)), env=self.environment, stdout=file, stderr=file).returncode:
                raise FBPError(f"{command[0]} failed. Its output is at the end of {log}.")
            file.seek(start)
            return file.read().decode(errors="replace")
