"""import-linter holds the layers. It cannot see a circle through a package's own `__init__`."""

from graphlib import TopologicalSorter

import grimp


def test_no_file_is_part_of_an_import_circle():
    graph = grimp.build_graph("npu", "serving", "deviceplugin", "daemonkit", cache_dir=None)
    imports = {each: graph.find_modules_directly_imported_by(each) for each in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules
