import os

import pytest

from nnunet_fbp import FBPError
from nnunet_fbp._support.cores import cpu_count, limited_threads, quotas


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, ()),
        ("0::/", {"cpu.max": "150000 100000"}, (2,)),
        ("0::/pod/box", {"pod/cpu.max": "400000 100000", "pod/box/cpu.max": "max 100000"}, (4,)),
        ("3:cpu,cpuacct:/id", {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"}, (3,)),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, ()),
    ],
)
def test_a_containers_quota_is_read(tmp_path, own, files, expected):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert quotas(tmp_path, tmp_path / "own") == expected


def test_a_quota_limits_the_threads_and_the_user_overrules_it(monkeypatch):
    monkeypatch.setattr("nnunet_fbp._support.cores.quotas", lambda: (1,))
    before = dict(os.environ)
    for asked, expected in ((None, 1), (3, 3)):
        with limited_threads(asked):
            assert cpu_count() == int(os.environ["OMP_NUM_THREADS"]) == expected
    with pytest.raises(FBPError, match="from 1 up"), limited_threads(0):
        pass
    assert os.environ == before
