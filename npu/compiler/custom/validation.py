"""The checks of a custom kernel that need no shapes. `expansion` makes the others."""

from collections.abc import Iterable, Sequence, Set

from npu.compiler.ir import custom_form as form
from npu.compiler.ir.custom_form import Definition, Length, Line, Statement, View
from npu.compiler.ir.custom_primitive import as_dim
from npu.compiler.ir.primitives import require
from npu.isa import dims

MAX_NESTING = 16
# The race finder numbers three lists for each NPC in a byte.
MAX_NPCS = 64


def check_definition(kernel: Definition) -> None:
    """Raises ValueError unless the definition is well formed, with no dangling reference."""
    require(0 < len(kernel.bodies) <= MAX_NPCS, "a wrong number of NPCs")
    require(kernel.input_count < len(kernel.arguments), "it has no output")
    require(all(path and path.isprintable() for path in kernel.files), "an unprintable file name")
    require(all(name.isidentifier() for name in kernel.symbols), "a symbol is not a name")
    require(len(set(kernel.symbols)) == len(kernel.symbols), "a symbol is there twice")
    require(all(each.memory == "llb" for each in kernel.shared), "only LLB is shared")
    symbols = set(kernel.symbols)
    for body in kernel.bodies:
        require(all(each.memory != "llb" for each in body.own), "LLB is no NPC's own")
        checker = _Checker(kernel, body)
        checker.line(kernel.line)
        checker.lengths(kernel.line, (n for x in kernel.arguments for n in x.shape), symbols)
        for each in (*kernel.shared, *body.own):
            checker.lengths(each.line, each.shape, symbols)
        checker.block(body.statements, symbols, 0)


class _Checker:
    def __init__(self, kernel: Definition, body: form.Body) -> None:
        self._files = len(kernel.files)
        self._tiles = {"arguments": kernel.arguments, "shared": kernel.shared, "own": body.own}

    def line(self, line: Line) -> None:
        require(line[0] < self._files, "a line is in no file")

    def lengths(self, line: Line, lengths: Iterable[Length | None], symbols: Set[str]) -> None:
        self.line(line)
        for length in lengths:
            if isinstance(length, str):
                known = dims.symbols(as_dim(length)) <= symbols
                require(known, "line {} uses a loop's counter outside the loop", line[1])
            else:
                require(not abs(length or 0) >> 63, "a length is too large")

    def block(self, statements: Sequence[Statement], symbols: Set[str], depth: int) -> None:
        require(depth <= MAX_NESTING, "loops are nested over {} deep", MAX_NESTING)
        for each in statements:
            views: Sequence[View] = ()
            lengths: Sequence[Length | None] = ()
            match each:
                case form.Move():
                    views = each.target, each.source
                case form.Product():
                    views, lengths = (each.target, each.left, each.right), [each.accumulate]
                case form.Compute():
                    views, lengths = (each.target, *each.inputs), [x.length for x in each.numbers]
                    _check_values(each)
                case form.Require():
                    lengths = [each.condition]
                case form.Repeat():
                    lengths = [each.count]
                    require(each.symbol not in symbols, "a loop's counter has a taken name")
                    self.block(each.body, symbols | {each.symbol}, depth + 1)
            self.lengths(each.line, lengths, symbols)
            for view in views:
                self._view(view, symbols)

    def _view(self, view: View, symbols: Set[str]) -> None:
        require(view.number < len(self._tiles[view.owner]), "a view of no tile")
        for step in view.steps:
            match step:
                case form.Cut():
                    self.lengths(step.line, (step.start, step.count, step.step), symbols)
                case form.Reshape():
                    self.lengths(step.line, step.shape, symbols)
                case form.Reorder():
                    self.line(step.line)


def _check_values(compute: form.Compute) -> None:
    leaves = len(compute.inputs) + len(compute.numbers)
    require(leaves, "nothing to compute")
    for count, operation in enumerate(compute.operations, leaves):
        require(0 <= max(operation.operands, default=-1) < count, "an undefined value")
