"""nsys before 2025 tells the nvtx package that no domain is enabled."""

import json

import pytest

from tests.support.jobs import AUTONVTX, steps_in
from tests.support.nsight import ON_OUR_WINDOW
from tests.support.nsys_tool import captured, on_path, under_nsys
from tests.support.stepping import WITH_RULES, as_ranks, train, write_stepping_job


@pytest.fixture(autouse=True)
def stepping_job(job):
    write_stepping_job(job)


def test_the_users_own_gets_ranges_with_their_domains(job, oldest_nsys):
    launcher = [*AUTONVTX, "run", *WITH_RULES, "--steps", "2-3", "--"]
    job.execute(*oldest_nsys.profile("own", *ON_OUR_WINDOW), *launcher, *train(4))
    ranges = oldest_nsys.ranges(job.folder / "own.nsys-rep")
    assert steps_in(ranges) == [2, 3]
    assert [(r.domain, r.category) for r in ranges if r.name == "work"] == [("app", "forward")] * 2
    assert "app: work" in job.autonvtx("report", "own.nsys-rep", env=on_path(oldest_nsys)).stdout


def test_as_the_tool_it_captures_windows_of_ranks_that_come_and_go(job, oldest_nsys):
    # The first rank's end leaves the next start to a child of the second.
    first = train(7, 0.05, "2=open('opened', 'w')", "4=sys.exit()")
    wait = "1=while not os.path.exists('opened'): time.sleep(0.05)"
    second = train(7, 0.05, wait, "4=time.sleep(1)")
    under_nsys(job, oldest_nsys, *WITH_RULES, "--steps", "2,5-6", "--", *as_ranks(first, second))
    assert captured(job, oldest_nsys) == {"step-2": {0: [2], 1: [2]}, "steps-5-6": {1: [5, 6]}}


def test_as_the_tool_it_drops_none_of_the_jobs_variables(job, oldest_nsys):
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    given = {"MINE_PADDED": "YQ==", "MINE_FLAGS": "--a=%3D --b=100%25"}
    done = under_nsys(job, oldest_nsys, "--", "python", "-c", show, env=given)
    assert {k: v for k, v in json.loads(done.stdout).items() if "MINE_" in k} == given
