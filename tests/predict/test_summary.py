import os

import pytest

from nnunet_fbp.predict.summary import read_failures


@pytest.mark.parametrize("names", [("summary_part_0_of_2", "summary"), ("summary", "summary_part_1_of_3")])
@pytest.mark.parametrize(("statuses", "failed"), [(("failed", "done"), {}), (("done", "failed"), {"a": "why"})])
def test_the_latest_table_tells_whether_a_case_failed(tmp_path, names, statuses, failed):
    for time, (name, status) in enumerate(zip(names, statuses, strict=True)):
        (tmp_path / f"{name}.csv").write_text(f"case,status,notes\na,{status},why\n")
        os.utime(tmp_path / f"{name}.csv", (time, time))
    assert read_failures(tmp_path) == failed
