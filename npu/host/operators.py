"""`ops`, the namespace of ONNX operators that run eagerly on the card."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

import onnx

from npu.errors import quoted
from npu.runtime.eager.operators import run_operator
from npu.runtime.eager.tensor import Tensor


class _Operators:
    """Has each of ONNX's operators as a function: `ops.Softmax(x, axis=-1)`."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not onnx.defs.has(name):
            close = get_close_matches(name.capitalize(), dir(self), n=1)
            advice = f"; did you mean {close[0]}?" if close else ""
            raise AttributeError(f"ONNX has no operator {quoted(name)}{advice}")

        def call(*operands: object, **keywords: Any) -> Tensor | tuple[Tensor, ...]:
            results = tuple(map(Tensor, run_operator(name, operands, keywords)))
            return results[0] if len(results) == 1 else results

        call.__name__ = call.__qualname__ = name
        call.__doc__ = onnx.defs.get_schema(name).doc
        return call

    def __dir__(self) -> list[str]:
        return [schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain]


ops = _Operators()
