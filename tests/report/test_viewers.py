"""The HTML page in a real browser, and the trace in Perfetto's real reader."""

import re

import pytest

from tests.report.builders import MS, RunFolder
from tests.report.reading import report
from tests.support.browser import evaluate, query_perfetto
from tests.support.jobs import Job

pytestmark = pytest.mark.slow

HOSTILE = "</script><img src=x onerror='window.ran=1'>\"é"

LOOK_AT_THE_PAGE = """
const all = (selector) => [...document.querySelectorAll(selector)];
const names = () => all("#ranges tbody td:first-child").map((cell) => cell.textContent);
const heat = () => all(".cells b:nth-child(4)").map((b) => getComputedStyle(b).backgroundColor);
const click = (title) => all("#ranges button").find((b) => b.textContent === title).click();
const seen = {
  findings: all(".finding").map((p) => p.textContent),
  bars: all(".bar").map((bar) => [...bar.children].map((b) => b.getBoundingClientRect().height)),
  cells: all(".cells div").map((row) => [...row.children].map((cell) => cell.title)),
  layers: all("option").map((option) => option.textContent),
  heat: [heat()],
  orders: [names()],
  injected: [all("img").length, window.ran ?? 0],
  fetched: performance.getEntriesByType("resource").length,
};
for (const title of ["Own host time", "Range"]) { click(title); seen.orders.push(names()); }
const select = document.querySelector("select");
select.selectedIndex = 0;
select.dispatchEvent(new Event("change"));
seen.heat.push(heat());
return seen;
"""


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    run = RunFolder(tmp_path_factory.mktemp("page") / "run", command=[HOSTILE])
    for rank, (data, backward) in enumerate([(10, 350), (310, 50)]):
        step = [("data", data), ("forward", 80), ("backward", backward), (HOSTILE, 9)]
        run.process(rank=rank).steps([step] * 6)
    return report(run.write(), "html")


@pytest.fixture(scope="module")
def seen(page, tmp_path_factory):
    return evaluate(Job(tmp_path_factory.mktemp("browser")), page, LOOK_AT_THE_PAGE)


def test_the_page_needs_nothing_else(page, seen):
    assert not re.search(r"https?:|url\(|@import|<link|<script[^>]* src", page)
    assert seen["fetched"] == 0


def test_the_finding_and_bars_in_proportion(seen):
    assert seen["findings"][0].startswith("rank 1 spends 300 ms more in data")
    assert len(seen["bars"]) == 6
    data, forward, backward, _ = seen["bars"][2]
    assert (data / forward, backward / forward) == pytest.approx((2, 2.5), rel=0.02)


def test_the_heat_map_opens_on_the_phase_of_the_finding_and_can_show_another(seen):
    assert [row[3] for row in seen["cells"]] == ["rank 0, step 4: 10 ms", "rank 1, step 4: 310 ms"]
    in_data, in_whole_step = seen["heat"]
    assert in_data[0] != in_data[1]
    assert in_whole_step[0] == in_whole_step[1]


def test_the_table_sorts_by_value_and_by_name(seen):
    by_own_time = ["backward()", "data()", "forward()", f"{HOSTILE}()"]
    assert seen["orders"] == [by_own_time, by_own_time[::-1], sorted(by_own_time)]


def test_names_stay_text(seen):
    assert seen["injected"] == [0, 0]
    assert f"Host time: {HOSTILE}" in seen["layers"]


def test_a_long_run_is_drawn_in_a_bounded_number_of_columns(tmp_path):
    run = RunFolder(tmp_path / "run")
    run.process().steps([[("forward", 10)]] * 3000)
    assert report(run.write(), "html").count('<div class="bar"') == 99  # and the warm-up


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
