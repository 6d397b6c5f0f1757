from autonvtx.nsys.reports import Collector, Contents

CAPTURES = {
    1: Contents([10, 12]),
    2: Contents([20], ["<lambda>"]),
    10: Contents([20], ["<lambda>"]),
}


def collector_in(folder):
    for name in ("reports", "control"):
        (folder / name).mkdir()
    return Collector(folder, "out")


def test_a_report_and_its_export_are_renamed_alike_and_other_files_left(tmp_path):
    collector = collector_in(tmp_path)
    for name in ("out.1.nsys-rep", "out.1.sqlite", "out.10.qdstrm", "out.2.sqlite", "out2.sqlite"):
        (tmp_path / "reports" / name).write_text(name)
    collector.rename_all("node", CAPTURES)
    assert {path.read_text(): path.name for path in (tmp_path / "reports").iterdir()} == {
        "out.1.nsys-rep": "node-steps-10-12.nsys-rep",
        "out.1.sqlite": "node-steps-10-12.sqlite",
        "out.2.sqlite": "node-step-20-_lambda_.sqlite",
        "out.10.qdstrm": "node-step-20-_lambda__2.qdstrm",
        "out2.sqlite": "out2.sqlite",
    }
    assert collector.found == {1, 10}


def test_a_file_that_is_fetched_again_keeps_its_place(tmp_path):
    collector = collector_in(tmp_path)
    places = {collector.place("out.nsys-rep", "critic-rank3", CAPTURES) for _ in range(2)}
    assert places == {tmp_path / "reports" / "critic-rank3-steps-10-12.nsys-rep"}
