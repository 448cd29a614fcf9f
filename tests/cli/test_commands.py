import subprocess
import sys
from importlib.metadata import version

import pytest

import nnunet_fbp
from nnunet_fbp.cli.main import main
from nnunet_fbp.scans.volumes import write_volume
from tests.support.bodies import small_scan
from tests.support.models import stock_model


@pytest.mark.parametrize("module", ["main", "predict"])
def test_help_imports_no_heavy_library(module):
    program = "import sys, atexit; atexit.register(lambda: print(*sys.modules))\n"
    program += f"import nnunet_fbp.cli.{module} as m; m.main(['-h'])"
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert "usage:" in printed
    assert not {"numpy", "torch", "SimpleITK", "pydantic"} & set(printed.split())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("adapt a --reference b.nii.gz -o a", "overwrite the input"),
        ("adapt a/0.nii.gz --reference b.nii.gz -o b.nii.gz", "overwrite the input"),
        ("adapt a --reference b.nii.gz -o one.nii.gz", "must be a folder"),
        ("adapt a --reference coarse.nii.gz -o out", "shows no kernel"),
        ("profile a -o b.nii.gz", ".json"),
        ("profile missing", "does not exist"),
        ("locate a", "takes one"),
        ("demo a", "not empty"),
        ("export -m a -o out", "no model folder"),
    ],
)
def test_mistakes_get_their_cause(run, sites, tmp_path, line, cause):
    write_volume(small_scan(), tmp_path / "coarse.nii.gz")
    assert cause in run(line, status=1)


def test_a_bad_scan_is_reported_and_the_rest_are_done(run, sites, tmp_path):
    (tmp_path / "a/bad.nii").write_text("no scan")
    assert "bad.nii" in run("adapt a --reference soft -o out", status=1)
    assert "bad.nii" in run("profile a -o a.json", status=1)
    assert len(list((tmp_path / "out").glob("*.nii.gz"))) == 3
    assert sum(group.scans for group in nnunet_fbp.profile("a.json").groups) == 3


def test_predict_has_a_second_name_and_the_version_is_the_packages(run, tmp_path, capsys):
    write_volume(small_scan(), tmp_path / "a.nii.gz")
    assert "1 of 1 scans" in run(f"predict -i a.nii.gz -o out -m {stock_model(tmp_path / 'model')}")
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"nnunet-fbp {version('nnunet-fbp')}\n"
