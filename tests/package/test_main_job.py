"""An unmodified PyTorch script gets a labelled timeline of the steps asked for."""

import shutil
from importlib.metadata import distribution

import pytest

from tests.support.jobs import AUTONVTX, PYTHON, REPOSITORY, Job, names_in, steps_in
from tests.support.nsight import ON_OUR_WINDOW

pytestmark = pytest.mark.torch

RULES = REPOSITORY / "examples" / "rules.yaml"
TRAIN = [REPOSITORY / "examples" / "train.py", "--steps", 6]
TWO_STEPS = {
    "data": 4,
    "forward": 4,
    "backward": 4,
    "zero_grad": 2,
    "clip_grad_norm_": 2,
    "optimizer.step": 2,
}


@pytest.fixture(scope="module")
def plain_output(tmp_path_factory):
    output = Job(tmp_path_factory.mktemp("plain")).python(*TRAIN).stdout
    assert "step 6: loss" in output
    return output


def check_main_job(job, nsys, plain_output, *command, **options):
    stdout = job.execute(*command, **options).stdout
    assert all(line in stdout for line in plain_output.splitlines())
    ranges = nsys.ranges(job.folder / "report.nsys-rep")
    (job.folder / "report.nsys-rep").unlink()
    assert steps_in(ranges) == [3, 4]
    assert names_in(ranges, "torch") == TWO_STEPS
    assert names_in(ranges, "example") == {"loss": 4, "block": 8}
    phases = {r.category for r in ranges if r.domain == "torch"}
    assert phases == {"data", "forward", "backward", "optimizer"}
    steps = [r for r in ranges if r.name == "step"]
    for each in ranges:
        assert each.domain == "autonvtx" or sum(step.contains(each) for step in steps) == 1


def test_nsys_inside_the_launcher(job, nsys, plain_output):
    launcher = [*AUTONVTX, "run", "--rules", RULES, "--steps", "3-4", "--"]
    profiler = nsys.profile("report", *ON_OUR_WINDOW)
    check_main_job(job, nsys, plain_output, *launcher, *profiler, PYTHON, *TRAIN)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_by_both_ways_in(job, nsys, plain_output, source):
    if source == "wheel":
        job.python("-m", "pip", "wheel", "--no-deps", "-w", "dist", REPOSITORY)
        (package,) = (job.folder / "dist").glob("*.whl")
    else:
        checkout = shutil.ignore_patterns(".*", "__pycache__", "autonvtx-runs")
        shutil.copytree(REPOSITORY, job.folder / "origin", ignore=checkout)
        commit = "git init && git add . && git -c user.name=test -c user.email= commit -m test"
        job.execute("sh", "-c", commit, cwd=job.folder / "origin")
        package = f"git+file://{job.folder}/origin"
    job.python("-m", "venv", "--without-pip", "env")
    python, autonvtx = (job.folder / "env" / "bin" / name for name in ("python", "autonvtx"))
    job.python("-m", "pip", "--python", python, "install", "--no-compile", package)
    job.execute(autonvtx, "check", "--rules", RULES, "--no-builtin", TRAIN[0])
    # Lends torch. A folder named in a .pth file does not have its own .pth files run.
    (site,) = (job.folder / "env").glob("lib/*/site-packages")
    (site / "torch.pth").write_text(str(distribution("torch").locate_file("")))
    assert str(site) in job.execute(python, "-c", "import autonvtx; print(autonvtx)").stdout

    profiler = nsys.profile("report", *ON_OUR_WINDOW)
    launcher = [autonvtx, "run", "--rules", RULES, "--steps", "3-4", "--"]
    check_main_job(job, nsys, plain_output, *profiler, *launcher, python, *TRAIN)
    variables = {"AUTONVTX_RULES": RULES, "AUTONVTX_STEPS": "3-4"}
    check_main_job(job, nsys, plain_output, *profiler, python, *TRAIN, env=variables)
