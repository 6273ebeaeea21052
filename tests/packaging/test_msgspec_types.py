"""msgspec crashes the garbage collector on a fixed tuple in a union that has a constraint.

So it does in 0.19 and 0.23, for a type such as `Annotated[int, Meta(ge=1)] | tuple[int, int]`.
"""

import subprocess
import sys

from tests.support.paths import REPOSITORY

_PROGRAM = """
import gc, importlib, sys, msgspec

def subclasses(kind):
    return {x for each in kind.__subclasses__() for x in (each, *subclasses(each))}

for name in sys.argv[1:]:
    importlib.import_module(name)
gc.freeze()
for kind in subclasses(msgspec.Struct):
    if kind.__module__.startswith(("npu.", "serving.")):
        print(kind.__module__, kind.__name__, flush=True)
        decoders = [msgspec.json.Decoder(x.type) for x in msgspec.structs.fields(kind)]
        gc.collect()
"""


def test_the_collector_survives_the_fields_of_every_struct():
    paths = (*REPOSITORY.glob("npu/**/*.py"), *REPOSITORY.glob("serving/**/*.py"))
    users = (x for x in paths if any(word in x.read_text() for word in ("msgspec", "Fields")))
    modules = [".".join(each.relative_to(REPOSITORY).with_suffix("").parts) for each in users]
    result = subprocess.run([sys.executable, "-c", _PROGRAM, *modules], capture_output=True)
    assert result.returncode == 0, (result.stdout.splitlines()[-1:], result.stderr)
    assert b"classify _Request" in result.stdout
