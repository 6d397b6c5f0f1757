"""`--tool nsys` around a launcher whose processes nsys cannot see."""

import os

import pytest

from autonvtx.launch import other_hosts
from tests.support.nsys_tool import under_nsys


@pytest.mark.parametrize(
    ("command", "allocation", "named"),
    [
        ("srun -n 8 python train.py", {}, "srun"),
        ("env A=1 time /usr/bin/srun ./job.sh", {}, "srun"),
        ("mpirun -np 8 -H a:4,b:4 python train.py", {}, "mpirun"),
        ("mpiexec.hydra -f two python train.py", {}, "mpiexec.hydra"),
        ("mpirun --hostfile=two python train.py", {}, "mpirun"),
        ("mpirun python train.py", {"SLURM_JOB_NUM_NODES": "2"}, "mpirun"),
        ("mpiexec python train.py", {"PBS_NODEFILE": "two"}, "mpiexec"),
        ("mpirun -np 8 python train.py --host b", {"SLURM_JOB_NUM_NODES": "1"}, None),
        ("mpirun --host localhost:8 python train.py", {"SLURM_JOB_NUM_NODES": "2"}, None),
        ("mpirun --hostfile one python train.py", {}, None),
        ("torchrun train.py --launcher srun", {}, None),
    ],
)
def test_which_commands_leave_this_host(tmp_path, monkeypatch, command, allocation, named):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", allocation)
    (tmp_path / "one").write_text(f"# b\n{os.uname().nodename} slots=8\n\n")
    (tmp_path / "two").write_text("localhost slots=8\nb slots=8\n")
    warning = other_hosts.warning(command.split())
    assert f"{named} ... autonvtx run --tool nsys" in warning if named else warning is None


def test_it_is_said_first_and_the_job_still_runs(job, nsys):
    job.write("srun", "#!/bin/sh\necho the job begins >&2").chmod(0o755)
    first, second, *_ = under_nsys(job, nsys, "--", "./srun", "python").stderr.splitlines()
    assert first.startswith("autonvtx: nsys sees only the local srun")
    assert second == "the job begins"
