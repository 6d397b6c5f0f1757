import pytest

from tests.report.reading import document, in_ms, ranges_in_ms, report, rows

AUTOGRAD = 9
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


def add_step(export, number, at, pid=7):
    """The host needs 30 ms and then waits. The GPU is busy for 80 ms of the 100."""
    export.step(number, at, at + 100, pid)
    export.range("model", at + 5, at + 15, "forward", pid=pid)
    export.range("layer", at + 6, at + 8, pid=pid)
    export.range("backward", at + 15, at + 30, "backward", pid=pid)
    export.kernel(at + 7, at + 10, at + 30, pid=pid)
    export.kernel(at + 9, at + 30, at + 35, pid=pid)
    export.kernel(at + 16, at + 35, at + 75, pid=pid, thread=AUTOGRAD)
    export.kernel(at + 20, at + 60, at + 90, ALL_REDUCE, pid=pid, thread=AUTOGRAD)


def test_gpu_time_goes_to_the_phase_that_launched_it_and_host_time_is_untouched(export):
    add_step(export, 5, 0)
    add_step(export, 5, 1, pid=8)  # the same correlation ids
    role = document(export.write())["roles"][0]
    assert in_ms(role["host_ns"]) == {"forward": 10, "backward": 15, "other": 75}
    assert in_ms(role["gpu_busy_ns"]) == {"forward": 25, "backward": 40, "communication": 15}
    assert in_ms(role["gpu_idle_ns"]) == {"forward": 5, "other": 15}
    assert in_ms(role["gpu_communication_ns"]) == {"communication": 30}
    assert in_ms(role["gpu_exposed_communication_ns"]) == {"communication": 15}
    text = report(export.path)
    assert "Host time per step" in text
    assert "GPU time per step" in text


def test_a_range_has_the_gpu_time_of_its_launches_and_backward_that_of_autograds_thread(export):
    add_step(export, 5, 0)
    assert ranges_in_ms(export.write(), "gpu_own_ns") == {"model": 5, "layer": 20, "backward": 70}
    totals = {row["name"]: int(row["gpu_ns"]) / 1e6 for row in rows(export.path)}
    assert totals == {"step": 95, "model": 25, "layer": 20, "backward": 70}


def test_work_that_runs_after_the_host_has_moved_on_stays_with_its_step(export):
    export.step(5, 0, 10)
    export.step(6, 10, 20)
    export.kernel(1, 2, 50)
    export.kernel(11, 55, 70)
    export.kernel(None, 0, 1)
    steps = document(export.write())["roles"][0]["steps"]
    assert [in_ms(step["gpu_busy_ns"]) for step in steps] == [{"other": 48}, {"other": 15}]
    assert [in_ms(step["gpu_idle_ns"]) for step in steps] == [{"other": 1}, {"other": 5}]


def test_streams_count_once_devices_add_up_and_a_copy_hides_no_communication(export):
    export.step(5, 0, 100)
    export.kernel(1, 10, 40)
    export.kernel(2, 20, 50)
    export.kernel(3, 60, 70, ALL_REDUCE)
    export.kernel(4, 60, 70, None)
    export.kernel(5, 55, 75, device=1)
    role = document(export.write())["roles"][0]
    assert in_ms(role["gpu_busy_ns"]) == {"other": 60, "communication": 10}
    assert in_ms(role["gpu_exposed_communication_ns"]) == {"communication": 10}
    assert in_ms(role["gpu_idle_ns"]) == {"other": 130}
    assert in_ms(role["gpu_compute_ns"]) == {"other": 60}


def test_a_prefetching_threads_copy_is_not_credited_to_backward(export):
    export.step(5, 0, 100)
    export.range("backward", 0, 100, "backward")
    export.range("prefetch", 10, 20, "data", thread=8)
    export.kernel(15, 15, 18, None, thread=8)
    assert ranges_in_ms(export.write(), "gpu_total_ns") == {"prefetch": 3}
    assert in_ms(document(export.path)["roles"][0]["gpu_busy_ns"]) == {"data": 3}


def test_a_report_made_without_autonvtx(export):
    export.range("loss: train", 0, 50, domain="")
    for index in range(2):
        name = f"aten::mm, seq = {index}, op_id = {index}, sizes = [[2, 3]]"
        export.range(name, 10 + 10 * index, 15 + 10 * index, domain="", thread=AUTOGRAD)
        export.kernel(11 + 10 * index, 30 + 4 * index, 34 + 4 * index, thread=AUTOGRAD)
    export.name_thread(AUTOGRAD, "pt_autograd_0")
    totals = ranges_in_ms(export.write(), "gpu_total_ns")
    assert totals == {"loss: train": 8, "aten::mm, sizes = [[2, 3]]": 8}
    assert ranges_in_ms(export.path, "gpu_own_ns") == {"aten::mm, sizes = [[2, 3]]": 8}


def test_a_report_with_kernels_and_no_ranges(export):
    export.kernel(0, 1, 5)
    export.kernel(1, 8, 9)
    role = document(export.write())["roles"][0]
    assert (in_ms(role["gpu_busy_ns"]), in_ms(role["gpu_idle_ns"])) == ({"other": 5}, {"other": 3})
    for kind in ("text", "html", "csv", "perfetto"):
        assert report(export.path, kind)


@pytest.mark.parametrize(
    ("data", "compute", "expected"),
    [
        (2, (95, 95), []),
        (60, (38, 38), [("gpu_idle", "data", [])]),
        (2, (50, 50), [("exposed_communication", "communication", [])]),
        (2, (60, 95), [("gpu_straggler", None, [1])]),
    ],
)
def test_findings_from_the_gpu(export, data, compute, expected):
    for rank, pid in enumerate((7, 8)):
        export.mark("rank", 0, rank, pid=pid)
        for number in range(2, 8):
            at = 100 * number
            export.step(number, at, at + 100, pid)
            export.range("next", at, at + data, "data", pid=pid)
            export.kernel(at + data, at + data, at + data + compute[rank], pid=pid)
            export.kernel(at + data, at + data + compute[rank], at + 100, ALL_REDUCE, pid=pid)
    findings = document(export.write())["findings"]
    assert [(f["kind"], f["phase"], f["ranks"]) for f in findings] == expected
