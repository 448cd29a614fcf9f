"""Batches, as they are left running overnight."""

import csv
import gc
import json
import os
import resource
import shutil
import signal
import subprocess
import time

import dask
import distributed
import numpy as np
import pytest
import SimpleITK as sitk

from nnunet_fbp import FBPError, Predictor
from nnunet_fbp.cli.predict import main
from nnunet_fbp.predict.folder import predict_folder
from nnunet_fbp.predict.job import Job
from nnunet_fbp.predict.scores.accumulator import Scores
from nnunet_fbp.scans.volumes import write_volume
from tests.support.bodies import array, scanned, small_scan
from tests.support.dicom import PATIENT, write_series
from tests.support.models import stock_model

COUNT = 40


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return stock_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def cohort(tmp_path_factory, model):
    """A folder of scans, and the labels of an undisturbed run."""
    folder = tmp_path_factory.mktemp("cohort")
    for i in range(COUNT):
        write_volume(small_scan(i), folder / f"in/case{i:02}_0000.nii.gz")
    assert main(arguments(model, folder / "in", folder / "out")) == 0
    return folder / "in", results(folder / "out")


def arguments(model, scans, output, *more):
    return list(map(str, ["-i", scans, "-o", output, "-m", model, *more]))


def results(folder):
    return {path.name: array(sitk.ReadImage(path)).tobytes() for path in folder.glob("[!.]*.nii.gz")}


def table(path):
    with path.open(encoding="utf-8") as file:
        return {row["case"]: row for row in csv.DictReader(file)}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_resumes(model, cohort, output):
    """What is there is whole and stays untouched, and the rest is made."""
    scans, expected = cohort
    assert results(output).items() <= expected.items()
    done = {path: path.stat().st_mtime_ns for path in output.glob("case*.json")}
    assert len(done) < COUNT
    assert main(arguments(model, scans, output, "--continue_prediction")) == 0
    assert results(output) == expected
    assert all(path.stat().st_mtime_ns == written for path, written in done.items())
    assert [row["status"] for row in table(output / "summary.csv").values()] == ["done"] * COUNT
    assert not list(output.glob(".*"))


def test_a_mixed_folder_is_done_but_for_its_bad_scan_and_leaks_no_patient_field(model, tmp_path, capsys):
    scans, output = tmp_path / "in", tmp_path / "in/results"
    write_volume(scanned("edge-enhancing"), scans / "=sharp é_0000.nrrd")
    write_series(scans / "series", np.arange(0, 24, 3.0), ConvolutionKernel="B30f")
    (scans / "broken.nii.gz").write_bytes(b"\x1f\x8b nothing")
    options = "--adapt", "--reference", "soft", "--dicom-seg", "--verbose"

    assert main(arguments(model, scans, output, *options, "--dry-run")) == 1
    assert not output.exists()
    printed = capsys.readouterr()
    assert all(words in printed.out for words in ("broken: refused", "=sharp é.nrrd: smoothed", "1 scan: sharper"))
    for _ in range(2):  # The second run must not take the first one's results for scans.
        assert main(arguments(model, scans, output, *options)) == 1
    rows = table(output / "summary.csv")
    assert {name: row["status"] for name, row in rows.items()} == {
        "'=sharp é": "done",
        "broken": "failed",
        "series": "done",
    }
    assert rows["series"]["kernel_name"] == "B30f"
    assert float(rows["'=sharp é"]["sigma_mm"]) > 0.3
    assert float(rows["series"]["first_ml"]) == pytest.approx(
        (array(sitk.ReadImage(output / "series.nii.gz")) == 1).sum() * 0.012, abs=0.01
    )
    record = json.loads((output / "series.json").read_text())
    assert len(record["source"][0]["files"]) == 8
    assert {"read", "survey", "adapt", "resample", "segment", "export", "write"} <= record["seconds"].keys()
    assert (output / "series.seg.dcm").exists()
    captured = capsys.readouterr()
    assert "1 scan failed:\n  broken" in captured.err
    written = "".join(
        [*printed, *captured, *(path.read_text() for path in output.iterdir() if path.suffix in (".json", ".csv"))]
    )
    assert not any(field in written for field in PATIENT)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_is_finished_by_continuing(model, cohort, tmp_path, number):
    command = ["nnUNetv2_predict_fbp", *arguments(model, cohort[0], tmp_path)]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_for((tmp_path / "case02.json").exists)
        process.send_signal(number)
        assert process.wait(60) != 0
    (tmp_path / ".partial-1-case39.nii.gz").write_text("left by a killed run")
    assert_resumes(model, cohort, tmp_path)


def test_a_full_disk_leaves_no_broken_file(model, cohort, tmp_path):
    plans = len(json.dumps(json.loads((model / "plans.json").read_text()), indent=2)) + 1

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (plans, plans))

    command = ["nnUNetv2_predict_fbp", *arguments(model, cohort[0], tmp_path, "--save_probabilities")]
    run = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True, timeout=120)
    assert run.returncode == 1
    assert "File too large" in run.stderr
    assert "Traceback" not in run.stderr
    assert not list(tmp_path.glob("*.npz"))
    assert_resumes(model, cohort, tmp_path)


def test_continuing_refuses_other_options_and_weights_and_redoes_a_changed_scan(model, tmp_path, capsys):
    scan, output = tmp_path / "case.nii.gz", tmp_path / "out"
    write_volume(small_scan(0), scan)
    main(arguments(model, scan, output))
    before = results(output)
    for changed in (
        arguments(model, scan, output, "--tta"),
        arguments(stock_model(tmp_path / "other", gain=-1), scan, output),
    ):
        assert main([*changed, "--continue_prediction"]) == 1
        assert "other weights or options" in capsys.readouterr().err
    assert results(output) == before
    write_volume(small_scan(1), scan)
    assert main(arguments(model, scan, output, "--continue_prediction")) == 0
    assert results(output) != before


def test_parts_share_the_cases_out_and_keep_their_own_tables(model, cohort, tmp_path):
    scans, expected = cohort
    command = ["nnUNetv2_predict_fbp", *arguments(model, scans, tmp_path, "-num_parts", 2, "-part_id")]
    assert [process.wait(120) for process in [subprocess.Popen([*command, part]) for part in "01"]] == [0, 0]
    assert results(tmp_path) == expected
    assert [row["status"] for row in table(tmp_path / "summary.csv").values()] == ["done"] * COUNT
    assert list(table(tmp_path / "summary_part_1_of_2.csv")) == [f"case{i:02}" for i in range(1, COUNT, 2)]


@pytest.mark.parametrize("victim", ["case.nii.gz", "case.json", "dataset.json"])
def test_nothing_of_the_users_is_overwritten(model, tmp_path, capsys, victim):
    write_volume(small_scan(), tmp_path / ("case.nii.gz" if victim == "case.nii.gz" else "case_0000.nii.gz"))
    if victim.endswith("json"):
        (tmp_path / victim).write_text('{"mine": 1}')
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(arguments(model, tmp_path, tmp_path)) == 1
    assert (
        f"overwrite the input {tmp_path / victim}" in (error := capsys.readouterr().err)
        or f"overwrite {tmp_path / victim}" in error
    )
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_every_flag_of_nnunet_is_taken(model, tmp_path):
    write_volume(small_scan(), tmp_path / "a.nii.gz")
    flags = (
        "-p nnUNetPlans -tr nnUNetTrainer -c used -f 0 -step_size 0.5 --disable_tta --verbose --save_probabilities "
        "--continue_prediction -chk checkpoint_final.pth -npp 1 -nps 1 -num_parts 1 -part_id 0 -device cpu "
        "--disable_progress_bar --not_on_device"
    )
    assert main(arguments(model, tmp_path / "a.nii.gz", tmp_path / "out", *flags.split())) == 0
    assert json.loads((tmp_path / "out/a.json").read_text())["tiles"]["step_size"] == 0.5


def test_no_scan_is_held_once_it_is_written(model, cohort, tmp_path, monkeypatch):
    def held():
        return sum(isinstance(item, sitk.Image | Scores) for item in gc.get_objects())

    def counting(job, *arguments):
        counts.extend([held()] if job.name == "case39" else [])
        return run(job, *arguments)

    gc.collect()
    counts, run = [held()], Job.run
    monkeypatch.setattr(Job, "run", counting)
    assert len(predict_folder(Predictor(model), cohort[0], tmp_path).records) == COUNT
    assert counts[1] - counts[0] < 25  # those of the other scan in hand


def test_a_model_that_cannot_be_loaded_stops_the_run_and_no_scan_is_blamed(model, cohort, tmp_path):
    with pytest.raises(FBPError, match="livr"):
        predict_folder(Predictor(model, boxes={"first": "livr"}), cohort[0], tmp_path)
    assert {row["status"] for row in table(tmp_path / "summary.csv").values()} == {"not reached"}


def test_a_dicom_seg_that_cannot_be_written_costs_nothing_else(model, tmp_path, capsys):
    write_series(tmp_path / "in/ct", [0, 3, 6], FrameOfReferenceUID="")
    assert main(arguments(model, tmp_path / "in", tmp_path / "out", "--dicom-seg")) == 1
    row = table(tmp_path / "out/summary.csv")["ct"]
    assert (row["status"], float(row["first_ml"]) > 0, len(results(tmp_path / "out"))) == ("done", True, 1)
    assert all("ct.seg.dcm could not be written" in text for text in (row["notes"], capsys.readouterr().err))


def test_a_scan_that_kills_its_worker_is_the_only_one_blamed(model, cohort, tmp_path):
    def doom():
        run = Job.run
        Job.run = lambda job, *others: (time.sleep(1), os._exit(1)) if job.name == "case00" else run(job, *others)

    class Doom(distributed.WorkerPlugin):
        def setup(self, worker):
            doom()

    for path in sorted(cohort[0].iterdir())[:3]:
        shutil.copy(path, tmp_path)
    options = {"n_workers": 1, "threads_per_worker": 3, "host": "127.0.0.1", "dashboard_address": None}
    with dask.config.set({"distributed.scheduler.allowed-failures": 0}), distributed.LocalCluster(**options) as cluster:
        with distributed.Client(cluster) as client:
            client.register_plugin(Doom())
        result = predict_folder(Predictor(model), tmp_path, tmp_path / "out", scheduler=cluster.scheduler_address)
    assert (list(result.failures), sorted(result.records)) == (["case00"], ["case01", "case02"])


def test_a_cluster_that_loses_a_worker_gives_the_local_labels(model, cohort, tmp_path):
    scans, expected = cohort
    file, quiet = tmp_path / "scheduler.json", {"stderr": subprocess.DEVNULL}
    local = "--host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
    scheduler = f"dask scheduler {local} --port 0 --scheduler-file {file}"
    worker = f"dask worker {local} --no-nanny --nthreads 1"
    processes = [subprocess.Popen(scheduler.split(), **quiet)]
    try:
        wait_for(lambda: file.exists() and file.read_text().endswith("}"))
        address = json.loads(file.read_text())["address"]
        logs = [tmp_path / f"worker{i}.log" for i in range(2)]
        for log in logs:
            with log.open("w") as stream:
                processes.append(subprocess.Popen([*worker.split(), address], stderr=stream))
        wait_for(lambda: all("Registered to" in log.read_text() for log in logs))
        output = tmp_path / "out"
        processes.append(
            subprocess.Popen(["nnUNetv2_predict_fbp", *arguments(model, scans, output, "--scheduler", address)])
        )
        wait_for(lambda: len(list(output.glob("case*.json"))) >= 4)
        processes[1].kill()
        assert len(list(output.glob("case*.json"))) < COUNT
        assert processes[-1].wait(120) == 0
    finally:
        for process in processes:
            process.kill()
            process.wait()
    assert results(output) == expected
