"""The trace in Perfetto's real reader."""

import pytest

from tests.report.builders import MS, RunFolder
from tests.report.reading import report
from tests.support.browser import query_perfetto

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror='window.ran=1'>\"é"


def test_perfetto_reads_every_range_of_two_hosts_on_one_clock(job):
    run = RunFolder(job.out)
    for rank, (host, boot) in enumerate([("a", 10**9), ("b", 10**15)]):
        process = run.process(host, pid=7, boot=boot, rank=rank)
        process.step(4, rank, 50)
        process.range("model", "forward", 10, 40, 4)
        process.range(HOSTILE, None, 20.000001, 40, 4, payload=float("nan"))
        process.range("request", None, 30, 70, 4, overlaps=True)
        process.range("request", None, 35, 90, 4, overlaps=True)
    slices, errors = query_perfetto(
        job,
        report(run.write(), "perfetto").encode(),
        """INCLUDE PERFETTO MODULE slices.with_context;
           SELECT process_name, name, ts, dur, extract_arg(arg_set_id, 'args.step') AS step,
                  iif(utid IS NULL, -1, depth) AS depth
           FROM thread_or_process_slice ORDER BY process_name, ts""",
        "SELECT name FROM stats WHERE value > 0 AND severity IN ('error', 'data_loss')",
    )
    assert errors == []
    assert slices == [
        (f"rank {rank} ({host}:7)", name, start, end - start, 4, depth)
        for rank, host in enumerate("ab")
        for name, start, end, depth in [
            ("step", rank * MS, 50 * MS, -1),
            ("model", 10 * MS, 40 * MS, 0),
            (HOSTILE, 20 * MS + 1, 40 * MS, 1),
            ("request", 30 * MS, 70 * MS, -1),
            ("request", 35 * MS, 90 * MS, -1),
        ]
    ]
