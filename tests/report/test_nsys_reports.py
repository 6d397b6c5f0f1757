"""`report` and `diff` on what a real Nsight Systems writes."""

import os

import pytest

from tests.report.reading import command, document, rows
from tests.support.jobs import AUTONVTX, PYTHON
from tests.support.nsight import ON_OUR_WINDOW
from tests.support.stepping import WITH_RULES, train, write_stepping_job

TRAIN = (*WITH_RULES, "--", *train(7, 0.02))


@pytest.fixture(params=["nsys", "older_nsys"])
def any_nsys(request, nsys):
    return request.getfixturevalue(request.param)


def prepare(job, nsys, monkeypatch):
    write_stepping_job(job)
    monkeypatch.setenv("PATH", f"{nsys.path.parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("RANK", "3")


def described(path):
    columns = ("rank", "step", "domain", "category", "name")
    return [tuple(map(row.get, columns)) for row in rows(path) if row["name"] != "capture"]


def expected(*steps):
    labels = [("autonvtx", "", "step"), ("app", "forward", "work")]
    return [("3", str(step), *label) for step in steps for label in labels]


def test_a_run_folder_with_a_report_for_each_window(job, any_nsys, monkeypatch):
    prepare(job, any_nsys, monkeypatch)
    job.run("--tool", "nsys", "--steps", "2-3,5-6", *TRAIN)
    files = sorted(job.folder.rglob("*"))
    assert described(job.out) == expected(2, 3, 5, 6)
    (role,) = document(job.out)["roles"]
    assert role["host_step_time"]["count"] == 4
    assert role["host_ns"]["forward"] >= 20e6
    assert [step["host_between_steps_ns"] is None for step in role["steps"]] == [True, False] * 2
    assert sorted(job.folder.rglob("*")) == files


def test_the_users_own_report_and_its_export(job, nsys, monkeypatch, capfd):
    prepare(job, nsys, monkeypatch)
    run = (*AUTONVTX, "run", "--out", job.out, "--steps", "3-5", *TRAIN)
    job.execute(*nsys.profile("own", *ON_OUR_WINDOW), *run)
    own = job.folder / "own.nsys-rep"
    assert described(own) == described(nsys.export(own)) == expected(3, 4, 5)
    command("diff", own, own.with_suffix(".sqlite"), "--fail-over", "0")

    command("report", job.out, status=2)
    assert "autonvtx report NAME.nsys-rep" in capfd.readouterr().err
    own.write_bytes(own.read_bytes()[:3000])
    command("report", own, status=2)
    assert "is the report complete" in capfd.readouterr().err


def test_a_report_made_without_autonvtx_that_leaves_ranges_open(job, nsys, monkeypatch):
    prepare(job, nsys, monkeypatch)
    script = """
        import time, nvtx

        nvtx.start_range("never ended")
        with nvtx.annotate("Epoch: 1", payload=0.5):
            time.sleep(0.02)
        nvtx.push_range("never popped")
    """
    job.execute(*nsys.profile("plain"), PYTHON, job.write("plain.py", script))
    ranges = rows(job.folder / "plain.nsys-rep")
    assert [(row["rank"], row["domain"], row["name"], row["payload"]) for row in ranges[:2]] == [
        ("3", "", "never ended", ""),
        ("3", "", "Epoch: 1", "0.5"),
    ]
    times = [int(row[edge]) for row in ranges for edge in ("start_ns", "end_ns")]
    assert 20e6 <= max(times) - min(times) < 60e9
