"""import-linter misses a circle between a package and its own modules, so this looks for any."""

import graphlib

import grimp


def test_no_modules_import_each_other_but_for_start_ups_late_import():
    graph = grimp.build_graph("autonvtx", cache_dir=None)
    graph.remove_import(importer="autonvtx.agent.boot", imported="autonvtx.agent.runtime.agent")
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
