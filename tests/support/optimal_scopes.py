"""A yardstick for the compiler's choice of memory scopes: the optimum, as HiGHS finds it."""

from collections import defaultdict
from unittest.mock import patch

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import dok_array

from npu.compiler.lowering.grouping import placement
from npu.compiler.lowering.grouping.scopes import traffic_cycles
from npu.isa.tile import Space

L1, LLB, DDR = SCOPES = (Space.L1, Space.LLB, Space.DDR)


def least_cycles(requests, rooms, spec):
    """The least traffic of any scopes whose bytes fit. Addresses are ignored, so it is a bound.

    The binary variables say that a tensor is "in" a scope; that it is "over" the tensor that it
    replaces there; and that a task "stages", which takes its spare LLB.
    """
    rows, taken = [], defaultdict(dict)
    for n, request in enumerate(requests):
        rows.append(({("in", n, x): 1 for x in SCOPES if request.bytes_in(x)}, 1, 1))
        rows += (({("in", n, DDR): 1, ("stages", t): -1}, -np.inf, 0) for t in request.uses)
        for scope in filter(request.bytes_in, (L1, LLB)):
            for time in request.live_range:
                taken[time, scope]["in", n, scope] = request.bytes_in(scope)
            old = request.overwrites
            if old is not None and requests[old].bytes_in(scope):
                taken[request.uses[0], scope]["over", n, scope] = -request.bytes_in(scope)
                rows += (({("over", n, scope): 1, ("in", x, scope): -1}, -1, 0) for x in (n, old))
    for (time, scope), terms in taken.items():
        room = rooms[time]
        staging = {("stages", time): len(room.all_llb) - len(room.llb)} if scope is LLB else {}
        rows.append((terms | staging, -np.inf, len(room.l1 if scope is L1 else room.all_llb)))

    columns = {key: n for n, key in enumerate(dict.fromkeys(k for x, _, _ in rows for k in x))}
    matrix = dok_array((len(rows), len(columns)))
    for row, (terms, _, _) in enumerate(rows):
        for key, coefficient in terms.items():
            matrix[row, columns[key]] = coefficient
    costs = [
        traffic_cycles(requests[key[1]].moved_bytes, key[2], spec) if key[0] == "in" else 0
        for key in columns
    ]
    _, lows, highs = zip(*rows, strict=True)
    constraints = LinearConstraint(matrix.tocsr(), lows, highs)
    options = {"mip_rel_gap": 0}
    result = milp(
        costs, integrality=1, bounds=Bounds(0, 1), constraints=constraints, options=options
    )
    assert result.success, result.message
    return result.fun


def traffic_beside_the_optimum(lower):
    """Cycles of traffic, ours and the least, for each distinct allocation that `lower()` makes."""
    allocations, allocate = {}, placement.allocate

    def recording(*problem):
        return allocations.setdefault(problem, allocate(*problem))

    with patch.object(placement, "allocate", recording):
        lower()
    for (requests, rooms, spec), blocks in allocations.items():
        scopes = (block.scope if block else DDR for block in blocks)
        pairs = zip(requests, scopes, strict=True)
        if ours := sum(traffic_cycles(x.moved_bytes, scope, spec) for x, scope in pairs):
            yield ours, least_cycles(requests, rooms, spec)
