"""The graph verifier. The frontend keeps these invariants, but a graph from a file may not.

`Node.make` has checked each node against its operands. These are the checks of the whole graph.
"""

from npu.compiler.ir.control import Branch, Loop, Measure, Result
from npu.compiler.ir.graph import Graph
from npu.compiler.ir.primitives import Input, require
from npu.compiler.partition.stages import HostStage, Region, find_stages
from npu.isa import dims

# The depth of branches and loops, which the host executes recursively.
MAX_NESTING = 128


def check_graph(graph: Graph) -> None:
    """Raises ValueError."""
    require(graph.outputs, "it has no output")
    _check_inputs(graph)
    _check_symbols(graph)
    ends = (*graph.inputs, *graph.outputs.values())
    require(not any(node.half for node in ends), "an input or output is rounded")
    operands = (x for node in graph.nodes if not isinstance(node.op, Result) for x in node.inputs)
    for node in (*operands, *graph.outputs.values()):
        has_tensor = not isinstance(node.op, Branch | Loop | Measure)
        require(has_tensor, "a node that has no tensor is used")
    _check_nesting(find_stages(graph).main, 0)


def _check_inputs(graph: Graph) -> None:
    named = {node.op.name: node for node in graph.nodes if isinstance(node.op, Input)}
    require(tuple(named.values()) == graph.inputs, "the inputs are not the input nodes, by name")


def _check_symbols(graph: Graph) -> None:
    free = (dim for node in graph.inputs for dim in node.shape if not isinstance(dim, int))
    given = set(map(dims.symbol_name, free))
    require(None not in given, "an input's length is neither a number nor a name")
    require(given.isdisjoint(graph.definitions), "an input's length is defined again")
    known = given.union(graph.definitions)
    require(all(node.symbols <= known for node in graph.nodes), "a symbol has no definition")


def _check_nesting(region: Region, depth: int) -> None:
    require(depth <= MAX_NESTING, "its control flow is nested too deeply")
    for stage in region:
        for inner in stage.regions if isinstance(stage, HostStage) else ():
            _check_nesting(inner, depth + 1)
