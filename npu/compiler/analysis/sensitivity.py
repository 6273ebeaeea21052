"""Finds the tensors whose consumers would turn an FP16 rounding error into a wrong answer.

Each analysis walks backwards from such consumers. The more a consumer magnifies an error, the
further back its inputs have to be exact.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from npu.compiler.ir.control import Branch, Loop
from npu.compiler.ir.custom_primitive import Custom
from npu.compiler.ir.graph import Graph, Node, under_views
from npu.compiler.ir.primitives import (
    Contract,
    Movement,
    Sort,
    accumulates,
)
from npu.isa.dtypes import DType

_COMPARISONS = ("eq", "lt", "le")
ROUNDING_FUNCTIONS = ("floor", "ceil", "round")
# A small relative error in their operand can become any error in their result.
_ILL_CONDITIONED = (
    *ROUNDING_FUNCTIONS,
    *("rem", "bitcast", "log", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "acosh", "atanh"),
)


def is_product(node: Node) -> bool:
    return isinstance(node.op, Contract)


def is_copy(node: Node) -> bool:
    """Whether it only moves its operands' elements."""
    return isinstance(node.op, Movement) and not accumulates(node.op)


def copied_operands(node: Node) -> list[Node]:
    """Those whose elements a copy moves: all but its indices."""
    return [x for x in node.inputs if x.dtype is node.dtype] if is_copy(node) else []


def upstream(starts: Iterable[Node], sources: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The transitive closure of `sources`. Loop-carried state may form a cycle."""
    found = set(starts)
    pending = list(found)
    while pending:
        new = set(sources(pending.pop())) - found
        found |= new
        pending += new
    return found


class Sensitivity:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._consumers: defaultdict[Node, list[Node]] = defaultdict(list)
        self._arguments: dict[Node, Sequence[Node]] = {}  # What each loop parameter is bound to.
        for node in graph.nodes:
            for each in node.inputs:
                self._consumers[each].append(node)
            if isinstance(node.op, Loop):
                parts = node.op.parts(node.inputs)
                bound = zip(parts.initial, parts.following, strict=True)
                self._arguments.update(zip(parts.state, bound, strict=True))
                self._arguments.update(zip(parts.items, zip(parts.scanned), strict=True))
        # The rounding that INT8 calibration inserted, which is far coarser than FP16's.
        self._calibrated = upstream(
            (x for x in graph.nodes if x.function == "saturate"),
            lambda x: x.inputs[:1] if x.function in ("saturate", "add") else (),
        )

    def must_be_exact(self) -> set[Node]:
        """The tensors, weights included, that may not be rounded to FP16.

        - All that a logarithm, an angle or an integer is computed from. An exponential ends
          that at the product before it: `log(softmax(x))` is no worse off than `x`.
        - What is compared or sorted, and the operands of the products that give it.
        - The outputs, and whatever the host or a custom kernel reads.
        """
        nodes = self._graph.nodes
        magnified = upstream(
            _operands(filter(self._is_ill_conditioned, nodes)),
            lambda x: () if x.function == "exp" else self._float_sources(x),
        )
        decisions = [x for x in nodes if _compares_floats(x) and not self._is_activation(x)]
        compared = self._back_to_products(_operands(decisions))
        before = _operands(x for x in compared if is_product(x))
        exponents = _operands(x for x in magnified if x.function == "exp")
        state = (x for parameter, own in self._arguments.items() if len(own) > 1 for x in own)
        read = [*self._graph.outputs.values(), *_operands(filter(_compares_floats, nodes))]
        read += [x for node in nodes for x in _read_from_outside(node)]
        return set().union(
            magnified,
            compared,
            self._back_to_products([*before, *exponents, *state]),
            upstream(read, copied_operands),
        )

    def must_avoid_winograd(self) -> set[Node]:
        """The products that may not use Winograd's method, which turns an exact zero into noise.

        They are all those that any discrete decision depends on, and those whose result goes to an
        output, a root or a divisor with no product or exponential on the way.
        """
        nodes = self._graph.nodes
        discrete = [x for x in nodes if _compares_floats(x) or self._is_ill_conditioned(x)]
        discrete += [x for x in nodes if isinstance(x.op, Custom)]
        singular = [x.inputs[0] for x in nodes if x.function in ("sqrt", "pow")]
        singular += [x.inputs[1] for x in nodes if x.function == "div"]
        near = upstream(
            [*singular, *self._graph.outputs.values()],
            lambda x: () if is_product(x) or x.function == "exp" else self._sources(x),
        )
        return set(filter(is_product, near | upstream(discrete, self._sources)))

    def before_products(self) -> set[Node]:
        """All that the operands of products are computed from."""
        return upstream(_operands(filter(is_product, self._graph.nodes)), self._sources)

    def _sources(self, node: Node) -> Sequence[Node]:
        return self._arguments.get(node, node.inputs)

    def _float_sources(self, node: Node) -> Sequence[Node]:
        """An integer or a boolean has no rounding error to inherit."""
        is_float = node.dtype.kind == "f" or isinstance(node.op, Branch | Loop)
        return self._sources(node) if is_float else ()

    def _back_to_products(self, starts: Iterable[Node]) -> set[Node]:
        return upstream(starts, lambda x: () if is_product(x) else self._float_sources(x))

    def _is_ill_conditioned(self, node: Node) -> bool:
        to_integer = node.function == "cast" and node.dtype.kind in "iu"
        return (to_integer or node.function in _ILL_CONDITIONED) and node not in self._calibrated

    def _is_activation(self, node: Node) -> bool:
        """A test of one tensor that only chooses the formula for it, as in LeakyRelu."""
        tested = {x for x in node.inputs if under_views(x).value is None}
        users = self._consumers
        consumers = [y for x in users[node] for y in (users[x] if x.function == "not" else [x])]
        return (
            len(tested) == 1
            and bool(consumers)
            and all(x.function == "select" and tested.issubset(x.inputs[1:]) for x in consumers)
        )


def _operands(nodes: Iterable[Node]) -> Iterator[Node]:
    return (each for node in nodes for each in node.inputs)


def _compares_floats(node: Node) -> bool:
    to_bool = node.function == "cast" and node.dtype is DType.BOOL
    compares = to_bool or node.function in _COMPARISONS or isinstance(node.op, Sort)
    return compares and node.inputs[0].dtype.kind == "f"


def _read_from_outside(node: Node) -> Sequence[Node]:
    """The operands that leave the graph's own arithmetic, in the types that they have there."""
    match node.op:
        case Branch():
            branch = node.op.parts(node.inputs)
            return (*branch.if_true, *branch.if_false)
        case Loop():
            loop = node.op.parts(node.inputs)
            return (*loop.scanned, *loop.collected)
        case Custom():
            return node.inputs
    return ()
