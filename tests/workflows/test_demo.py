import json

from tests.support.commands import is_picture


def test_the_demo_runs_from_nothing_to_a_table_and_a_picture(run):
    assert "with --adapt" in run("demo out --epochs 1")
    assert is_picture("out/overlay.png")
    with open("out/adapted/sharp_0.json") as record:  # noqa: PTH123
        assert json.load(record)["adaptation"]["sigma_mm"] > 0.5
