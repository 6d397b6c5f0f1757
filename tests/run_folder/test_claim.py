"""Which folder a run gets."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from autonvtx.plan import Plan, Settings, Window
from autonvtx.run_folder import claim, owners
from autonvtx.run_folder.reader import read_manifest

COMMAND = ["python", "train.py"]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    for name in list(os.environ):
        if name.startswith(("SLURM_", "OMPI_", "PMI", "PBS_", "LSB_")):
            monkeypatch.delenv(name)


@pytest.fixture
def arrive(monkeypatch):
    """Claims `--out run` as a launcher on `host` would."""

    def claim_as(host="a", steps=3, **environment):
        with monkeypatch.context() as patch:
            patch.setattr(owners, "host", lambda: host)
            for name, value in environment.items():
                patch.setenv(name, str(value))
            asked = Plan(Settings(windows=(Window(steps, steps),), out=os.path.abspath("run")))
            plan = claim.choose_folder(asked, COMMAND)
            claim.ensure_folder(plan, COMMAND)
        return plan

    return claim_as


def folder(plan):
    return Path(plan.settings.out).name


def leave(plan):
    owners.leave(plan.settings.out, plan.run_id)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        (["torchrun", "--nproc-per-node", "2", "src/train.py", "cfg.py"], "train"),
        (["python", "-m", "pkg.fit"], "pkg.fit"),
        (["/bin/bash", "go.sh"], "bash"),
        (["python", "../a b;$(c).py"], "a_b_c_"),
        ([], "run"),
    ],
)
def test_the_default_folder_is_new_and_named_by_the_script(tmp_path, command, name):
    first, second = (Path(claim.choose_folder(Plan(), command).settings.out) for _ in range(2))
    assert first.parent == tmp_path / "autonvtx-runs"
    assert first.name.startswith(f"{name}-{time.strftime('%Y')}")
    assert first != second
    assert not any(tmp_path.iterdir())


def test_racing_processes_make_one_whole_manifest():
    plan = claim.choose_folder(Plan(), COMMAND)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: claim.ensure_folder(plan, COMMAND), range(32)))
    manifest = read_manifest(Path(plan.settings.out))
    assert Plan.from_json(manifest["plan"]) == plan
    assert sorted(os.listdir(plan.settings.out)) == ["control", "processes", "reports", "run.json"]


def test_nodes_of_a_running_job_share_the_folder(arrive):
    assert [folder(arrive(host)) for host in "abc"] == ["run"] * 3


def test_a_later_job_gets_a_sibling_and_its_nodes_share_that(arrive, capfd):
    leave(arrive("a"))
    before = Path("run/run.json").read_bytes()
    assert [folder(arrive(host)) for host in "bca"] == ["run-2"] * 3
    assert Path("run/run.json").read_bytes() == before
    assert capfd.readouterr().err.count("holds another run") == 1


def test_other_settings_or_another_scheduler_job_never_share(arrive):
    arrive("a", SLURM_JOB_ID=1)
    assert folder(arrive("b", steps=4, SLURM_JOB_ID=1)) == "run-2"
    assert folder(arrive("b", SLURM_JOB_ID=2)) == "run-3"
    assert folder(arrive("b", SLURM_JOB_ID=1, SLURM_RESTART_COUNT=1)) == "run-4"


def test_a_late_task_joins_its_srun_but_the_next_srun_does_not(arrive):
    def task(number, step):
        return arrive(SLURM_JOB_ID=9, SLURM_STEP_ID=step, SLURM_PROCID=number)

    leave(task(0, step=0))
    assert folder(task(1, step=0)) == "run"
    assert folder(task(2, step=1)) == "run-2"


def test_a_second_command_in_one_allocation_is_another_run(arrive):
    leave(arrive(SLURM_JOB_ID=9, SLURM_STEP_ID=0))
    assert folder(arrive(SLURM_JOB_ID=9, SLURM_STEP_ID=0)) == "run-2"


def test_an_old_run_on_other_hosts_counts_as_killed(arrive):
    arrive("a")
    manifest = json.loads(Path("run/run.json").read_text())
    Path("run/run.json").write_text(json.dumps({**manifest, "created_ns": 1}))
    assert folder(arrive("b")) == "run-2"


def test_a_foreign_run_json_is_left_alone(arrive):
    Path("run").mkdir()
    Path("run/run.json").write_text("[not ours")
    assert folder(arrive()) == "run-2"


def test_a_folder_taken_after_it_was_chosen_is_not_mixed_into(arrive):
    late = claim.choose_folder(Plan(Settings(out=os.path.abspath("run"))), COMMAND)
    arrive()
    with pytest.raises(FileExistsError):
        claim.ensure_folder(late, COMMAND)


def test_a_reused_pid_is_not_the_process_that_had_it():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert owners.is_alive(child.pid, time.time_ns())
        assert not owners.is_alive(child.pid, time.time_ns() - 60 * 10**9)
    assert not owners.is_alive(child.pid, time.time_ns())


@pytest.mark.parametrize("writable", [True, False])
def test_a_cause_is_said_once(arrive, capfd, writable):
    plan = arrive() if writable else claim.choose_folder(Plan(Settings(out="/dev/null/x")), [])
    for key in ("disk", "disk", "other", "disk"):
        claim.say_once(plan, key, key)
    assert capfd.readouterr().err == "autonvtx: disk\nautonvtx: other\n"
