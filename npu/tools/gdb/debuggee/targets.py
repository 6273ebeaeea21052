"""What can be debugged: a model with its inputs, or a Python script that uses the card.

Each has the `nodes` that are known before a run, the `path` of the file that has its kernels, and
the `folder` that it is in.
"""

import os
import runpy
import sys
import traceback
from collections import defaultdict
from collections.abc import Container, Sequence
from contextlib import closing
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from npu.compiler.options import CompileOptions
from npu.errors import InputError, NpuError, quoted
from npu.hardware.access.holder import held_clusters
from npu.runtime.execution.model import LoadedModel
from npu.runtime.load import load_model
from npu.runtime.loading.models import open_tensor_model
from npu.runtime.programs.signature import Signature
from npu.runtime.user_files.tensor_files import (
    check_writable,
    describe,
    input_paths,
    read_typed_inputs,
    write_outputs,
)


class ModelTarget:
    def __init__(
        self,
        model: str,
        options: CompileOptions,
        clusters: int,
        inputs: Sequence[str],
        output: Path | None,
    ) -> None:
        self._compiled = open_tensor_model(model, options)
        self._clusters, self._output = clusters, output
        self.path: str | None = None
        self.folder = Path(model).parent
        signature = Signature(self._compiled.graph, self._compiled.edge)
        self._feeds = read_typed_inputs(inputs, {x.name: x.dtype for x in signature.inputs})
        shapes = {name: tensor.shape for name, tensor in self._feeds.items()}
        self._compiled = replace(self._compiled.taking(shapes), make_general=None)
        Signature(self._compiled.graph, self._compiled.edge).check_tensors(self._feeds)
        if output is not None:
            sources = input_paths(inputs, [each.name for each in signature.inputs])
            check_writable(output, len(signature.outputs), sources)
        self.nodes = list(dict.fromkeys(x.origin for x in self._compiled.graph.nodes if x.origin))
        self._readers: defaultdict[str, list[str]] = defaultdict(list)
        for segment in self._compiled.stages.segments:
            for node in segment.graph.nodes:
                for operand in node.inputs:
                    if operand.inputs and operand.origin != node.origin:
                        self._readers[operand.origin].append(node.origin)

    def run(self, cluster: int | None) -> None:
        """On one host thread, so that a split model's parts always launch in the same order."""
        model = load_model(self._compiled, clusters=self._clusters, threads=1, executor="reference")
        with closing(model):
            if isinstance(model, LoadedModel):
                held = (each for each in held_clusters(os.environ) if int(each.id) == cluster)
                outputs = model.run(self._feeds, cluster=next(held, None))
            else:
                outputs = model.run(self._feeds)
        if self._output is not None:
            write_outputs(self._output, outputs)
        print(describe(outputs))

    def check_node(self, name: str) -> None:
        if name not in self.nodes:
            similar = " or ".join(map(quoted, get_close_matches(name, self.nodes)))
            advice = f"did you mean {similar}?" if similar else "`info nodes` lists them"
            raise InputError(f"the compiled model has no node {quoted(name)}; {advice}")

    def fused_into(self, name: str, present: Container[str]) -> str | None:
        """The nearest of the `present` nodes that reads this one, and so may do its work."""
        found = [name]
        for each in found:
            if each in present:
                return each
            found += [x for x in dict.fromkeys(self._readers.get(each, ())) if x not in found]
        return None


class ScriptTarget:
    """Its models and kernels are not known until it runs them."""

    def __init__(self, path: Path, arguments: Sequence[str]) -> None:
        if not path.is_file():
            raise InputError(f"cannot read {path}: there is no such file")
        self._path, self._arguments = path, arguments
        self.path: str | None = str(path)
        self.folder = path.parent
        self.nodes: list[str] = []

    def run(self, cluster: int | None) -> None:
        """As `python SCRIPT ARGUMENTS` would. It chooses its own clusters."""
        usual = sys.argv, sys.path[:]
        sys.argv = [str(self._path), *self._arguments]
        sys.path.insert(0, str(self._path.resolve().parent))
        try:
            runpy.run_path(str(self._path), run_name="__main__")
        except SystemExit as ending:
            if ending.code:
                raise NpuError(f"{self._path} exited with {ending.code}") from None
        except Exception as error:
            report = traceback.TracebackException.from_exception(error)
            while report.stack and report.stack[0].filename != str(self._path):
                del report.stack[0]
            raise NpuError(f"{self._path} failed:\n{''.join(report.format()).rstrip()}") from None
        finally:
            sys.argv, sys.path[:] = usual

    def check_node(self, name: str) -> None:
        """Any name is accepted, since the nodes are not known yet."""

    def fused_into(self, name: str, present: Container[str]) -> str | None:
        return name if name in present else None


Target = ModelTarget | ScriptTarget
