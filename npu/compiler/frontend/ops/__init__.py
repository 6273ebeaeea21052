"""The converters of ONNX operators, one file a family. Importing a file registers its operators.

`npu.compiler.frontend` says how to add an operator.
"""

from importlib import import_module
from pkgutil import iter_modules

for _family in iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
