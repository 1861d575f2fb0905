"""No module imports itself through others. Imports inside functions and under TYPE_CHECKING count too."""

from graphlib import TopologicalSorter

import grimp


def test_the_modules_have_no_import_cycle():
    graph = grimp.build_graph("megatron_ext", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert "megatron_ext.eagle3.ttt" in imports["megatron_ext.eagle3.model"]
    TopologicalSorter(imports).prepare()  # This raises a CycleError that lists the modules of a cycle.
