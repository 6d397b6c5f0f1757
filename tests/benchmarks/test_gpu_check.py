"""The verdicts of `make gpu-check`, on small databases with the schema of nsys's export."""

import itertools
import sqlite3

import pytest

from benchmarks.gpu_check import SPINS_FOR_EACH_STEP, faults_in
from tests.support.jobs import REPOSITORY

SCHEMA = """
CREATE TABLE StringIds (id, value);
CREATE TABLE NVTX_EVENTS (start, end, eventType, text, textId, int64Value, category, domainId);
CREATE TABLE CUPTI_ACTIVITY_KIND_RUNTIME (start, correlationId, globalTid);
CREATE TABLE CUPTI_ACTIVITY_KIND_KERNEL (shortName, correlationId, globalPid);
INSERT INTO StringIds VALUES (1, 'spin_kernel'), (2, 'step');
"""
PROCESS = 7 << 24


@pytest.fixture
def export():
    """What steps 3 and 4 of the job should leave."""
    database, clock = sqlite3.connect(":memory:"), itertools.count(1)
    database.executescript(SCHEMA)

    def insert(table, *row):
        database.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)

    for category, phase in enumerate(SPINS_FOR_EACH_STEP):
        insert("NVTX_EVENTS", 0, None, 33, phase, None, None, category, 1)
    for step in (3, 4):
        step_start = next(clock)
        for category, each in enumerate(SPINS_FOR_EACH_STEP.values()):
            start = next(clock)
            for launch in itertools.islice(clock, step * each):
                insert("CUPTI_ACTIVITY_KIND_RUNTIME", launch, launch, PROCESS + 1)
                insert("CUPTI_ACTIVITY_KIND_KERNEL", 1, launch, PROCESS)
            insert("NVTX_EVENTS", start, next(clock), 59, "call", None, None, category, 1)
        insert("NVTX_EVENTS", step_start, next(clock), 60, None, 2, step, None, 2)
    yield database
    database.close()


def test_a_right_report_passes_with_and_without_shapes(export):
    assert faults_in(export, [3, 4], shapes=False) == []
    assert faults_in(export, [3, 4], shapes=True) == ["0 kernels lie in ranges with shapes"]
    export.execute(
        "INSERT INTO NVTX_EVENTS VALUES (2, 3, 59, 'aten::mm, sizes = [[8]]', 0, 0, 9, 0)"
    )
    assert faults_in(export, [3, 4], shapes=True) == []


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (f"INSERT INTO CUPTI_ACTIVITY_KIND_KERNEL VALUES (1, 0, {PROCESS})", "outside every step"),
        ("DELETE FROM CUPTI_ACTIVITY_KIND_KERNEL WHERE rowid = 42", "11 slow kernels, not 12"),
        ("UPDATE NVTX_EVENTS SET category = 0 WHERE eventType = 59", "forward of step 3 has 18"),
        ("DELETE FROM NVTX_EVENTS WHERE category = 1", "outside every phase"),
        ("UPDATE NVTX_EVENTS SET int64Value = int64Value + 1", "steps [4, 5], not [3, 4]"),
        ("DROP TABLE CUPTI_ACTIVITY_KIND_KERNEL", "no kernels"),
    ],
)
def test_a_wrong_report_fails(export, damage, fault):
    export.execute(damage)
    assert fault in " ".join(faults_in(export, [3, 4], shapes=False))


def test_without_a_gpu_it_says_so_and_fails(job):
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    done = job.python("-m", "benchmarks.gpu_check", cwd=REPOSITORY, env=hidden, status=1)
    assert "no GPU" in done.stderr
