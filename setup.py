"""Installs the start-up hook through which nnU-Net finds the plugin. All else is in pyproject.toml."""

from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

HOOK = "import nnunet_fbp.plugin.discovery as discovery; discovery.install()\n"


class BuildWithHook(build_py):
    """Adds a .pth file to the root of the wheel."""

    def run(self) -> None:
        super().run()
        # An editable wheel leaves build_lib out and is assembled in install_lib instead.
        root = self.get_finalized_command("install").install_lib if self.editable_mode else self.build_lib
        Path(root, "nnunet_fbp.pth").write_text(HOOK)


setup(cmdclass={"build_py": BuildWithHook})
