"""RNN, GRU and LSTM. One GEMM projects the inputs of all time steps, and a loop does the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from npu.compiler.frontend.common.dynamic_axes import checked
from npu.compiler.frontend.common.indices import counting, reversed_if
from npu.compiler.frontend.context import Context, operator
from npu.compiler.frontend.ops.linear_algebra import matmul
from npu.compiler.ir.flow_builder import Iteration
from npu.compiler.ir.graph import Node
from npu.isa import dims
from npu.isa.dtypes import DType

Activation = Callable[[Node], Node]

_DIRECTIONS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
# Each activation, with the defaults of the `alpha` and `beta` that it takes.
_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1.0,),
    "Elu": (1.0,),
    "HardSigmoid": (0.2, 0.5),
    "Affine": (1.0, 0.0),
    "ScaledTanh": (1.0, 1.0),
}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. Each gate has `size` columns of `recurrent`, and of `bias`."""

    b: Context
    size: dims.Dim
    recurrent: Node
    bias: Node  # That of the recurrent product.
    peepholes: Node | None
    activations: Sequence[Activation]
    clip: float | None

    def gates(self, x: Node, first: int, count: int = 1) -> Node:
        return self.b.slice(x, x.rank - 1, first * self.size, count * self.size)

    def recur(self, hidden: Node, first: int, count: int) -> Node:
        product = matmul(self.b, hidden, self.gates(self.recurrent, first, count))
        return self.b.add(product, self.gates(self.bias, first, count))

    def activate(self, number: int, x: Node) -> Node:
        if self.clip is not None:
            x = self.b.apply("min", self.b.apply("max", x, -self.clip), self.clip)
        return self.activations[number](x)


# (the cell, one step's projected input, the state) -> the next state, hidden part first
Step = Callable[[_Cell, Node, Sequence[Node]], Sequence[Node]]


@operator("RNN")
def rnn(b: Context, *operands: Node | None) -> list[Node]:
    def step(cell: _Cell, x: Node, state: Sequence[Node]) -> list[Node]:
        return [cell.activate(0, b.add(cell.recur(state[0], 0, 1), x))]

    return _layer(b, operands, step, ["Tanh"], state_count=1)


@operator("GRU")
def gru(b: Context, *operands: Node | None) -> list[Node]:
    linear_before_reset = b.attribute("linear_before_reset", 0)

    def step(cell: _Cell, x: Node, state: Sequence[Node]) -> list[Node]:
        (hidden,) = state
        both = cell.activate(0, b.add(cell.recur(hidden, 0, 2), cell.gates(x, 0, 2)))
        update, reset = cell.gates(both, 0), cell.gates(both, 1)
        if linear_before_reset:
            memory = b.mul(cell.recur(hidden, 2, 1), reset)
        else:
            memory = cell.recur(b.mul(hidden, reset), 2, 1)
        candidate = cell.activate(1, b.add(memory, cell.gates(x, 2)))
        return [b.add(b.mul(b.sub(1, update), candidate), b.mul(update, hidden))]

    return _layer(b, operands, step, ["Sigmoid", "Tanh"], state_count=1)


@operator("LSTM")
def lstm(b: Context, *operands: Node | None) -> list[Node]:
    coupled = b.attribute("input_forget", 0)

    def step(cell: _Cell, x: Node, state: Sequence[Node]) -> list[Node]:
        hidden, memory = state
        sums = b.add(cell.recur(hidden, 0, 4), x)

        def gate(number: int, seen: Node) -> Node:
            """They are in the order input, output, forget."""
            total = cell.gates(sums, number)
            if cell.peepholes:
                total = b.add(total, b.mul(seen, cell.gates(cell.peepholes, number)))
            return cell.activate(0, total)

        input_gate = gate(0, memory)
        kept = b.sub(1, input_gate) if coupled else gate(2, memory)
        candidate = cell.activate(1, cell.gates(sums, 3))
        memory = b.add(b.mul(kept, memory), b.mul(input_gate, candidate))
        return [b.mul(gate(1, memory), cell.activations[2](memory)), memory]

    return _layer(b, operands, step, ["Sigmoid", "Tanh", "Tanh"], state_count=2)


def _layer(
    b: Context, operands: Sequence[Node | None], step: Step, defaults: list[str], state_count: int
) -> list[Node]:
    """Every step's hidden state, and then the last of each part of the state."""
    x, weights, recurrent, biases, lengths, *initial, peepholes = [*operands, *[None] * 8][:8]
    if x is None or weights is None or recurrent is None:
        raise ValueError("it needs an input and both weights")
    b.ignore("hidden_size")
    batch_first, clip = b.attribute("layout", 0), b.attribute("clip")
    directions = _DIRECTIONS[b.choice("direction", *_DIRECTIONS)]
    activations = _activations(b, defaults * len(directions))
    x = b.move_axis(x, 1, 0) if batch_first else x
    (_, batch, _), (_, columns, size) = x.shape, recurrent.shape
    zero = b.constant(0, x.dtype)
    biases = biases or b.broadcast(zero, (len(directions), 2 * columns))
    initial = [b.move_axis(s, 1, 0) if s and batch_first else s for s in initial[:state_count]]
    starts = [each or b.broadcast(zero, (len(directions), batch, size)) for each in initial]
    masks = []
    if lengths:
        lengths = _checked_lengths(b, lengths, x.shape[0], batch)
        masks = [b.apply("lt", counting(b, x.shape[0], DType.INT64, 2), lengths)]
        # As in ONNX Runtime, a sequence with no step ends in zeros, and not in its initial state.
        starts = [b.apply("select", b.apply("lt", 0, lengths), each, zero) for each in starts]

    by_direction = []
    for number, backwards in enumerate(directions):

        def own(tensor: Node, number: int = number) -> Node:
            return b.squeeze(b.slice(tensor, 0, number, 1), [0])

        cell = _Cell(
            b,
            size,
            b.transpose(own(recurrent), (1, 0)),
            b.slice(own(biases), 0, columns, columns),
            peepholes and own(peepholes),
            activations[number * len(defaults) :],
            clip,
        )
        projected = matmul(b, x, b.transpose(own(weights), (1, 0)))
        scanned = [b.add(projected, b.slice(own(biases), 0, 0, columns)), *masks]
        scanned = [reversed_if(b, each, backwards) for each in scanned]
        last, hidden = _steps(cell, step, list(map(own, starts)), scanned)
        by_direction.append([reversed_if(b, hidden, backwards), *last])

    results = []
    for parts in zip(*by_direction, strict=True):  # The directions' axis comes before the batch.
        lifted = [b.reshape(each, (*each.shape[:-2], 1, batch, size)) for each in parts]
        joined = b.concat(lifted, parts[0].rank - 2)
        results.append(b.move_axis(joined, -2, 0) if batch_first else joined)
    return results


def _steps(
    cell: _Cell, step: Step, initial: Sequence[Node], scanned: Sequence[Node]
) -> tuple[list[Node], Node]:
    b = cell.b

    def body(_: Node, state: Sequence[Node], items: Sequence[Node]) -> Iteration:
        following = step(cell, items[0], state)
        if len(items) == 1:
            return Iteration(following, following[:1])
        # A sequence that has ended keeps its state, and gives zeros.
        kept = [b.apply("select", items[1], *pair) for pair in zip(following, state, strict=True)]
        return Iteration(kept, [b.apply("select", items[1], following[0], 0)])

    last, (hidden,) = b.loop(b.sizes(scanned[0].shape[0]), initial, body, scanned)
    return last, hidden


def _checked_lengths(b: Context, lengths: Node, steps: dims.Dim, batch: dims.Dim) -> Node:
    """As a column, (batch, 1)."""
    lengths = b.reshape(b.cast(lengths, DType.INT64), (batch, 1))
    fits = b.apply("and", b.apply("le", 0, lengths), b.apply("le", lengths, b.sizes(steps)))
    return checked(b, lengths, fits, "each of sequence_lens must be from 0 to the number of steps")


def _activations(b: Context, defaults: list[str]) -> list[Activation]:
    """The alphas and the betas go, in order, to those that take one."""
    given = [each.decode().lower() for each in b.attribute("activations", ())]
    known = {name.lower(): name for name in _ACTIVATIONS}
    if unknown := set(given) - known.keys():
        raise ValueError(f"the activation {min(unknown)!r} is not supported")
    if 0 < len(given) < len(defaults):
        raise ValueError(f"it needs {len(defaults)} activations, not {len(given)}")
    lists = [iter(b.attribute(f"activation_{name}", ())) for name in ("alpha", "beta")]
    return [
        _activation(b, name, list(map(next, lists, _ACTIVATIONS[name])))
        for name in [known[each] for each in given] or defaults
    ]


def _activation(b: Context, name: str, values: Sequence[float]) -> Activation:
    if name == "Affine":
        return lambda x: b.add(b.mul(x, values[0]), values[1])
    if name == "ScaledTanh":
        return lambda x: b.mul(b.apply("tanh", b.mul(x, values[1])), values[0])
    return lambda x: b.call(name, x, **dict(zip(("alpha", "beta"), values, strict=False)))
