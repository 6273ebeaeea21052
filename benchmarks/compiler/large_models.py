"""Peak resident memory of compiling and loading large models, beside ONNX Runtime's.

Each figure is of a fresh process, imports included, and is followed by its ratio to the size of the
weights: in the source or compiled, whichever is larger. Every answer is checked against ONNX
Runtime's. The arguments are the two sizes in MiB, as FP32. The second takes twice as much disk.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.support.daemon import daemon_of
from benchmarks.support.tables import bar, table
from tests.support import large_models
from tests.support.onnx_models import assert_close

MIB = 1 << 20
PRINT_PEAK = '\nprint(open("/proc/self/status").read())'
ANSWER = """
import numpy
numpy.save(folder / "answer", session.run(None, dict(numpy.load(folder / "feeds.npz")))[0])
"""
PEER = "import onnxruntime; session = onnxruntime.InferenceSession(model)" + ANSWER
SESSION = "import npu; session = npu.InferenceSession(model, precision=precision)" + ANSWER
COMPILE = "import npu; npu.compile(model, precision).save(folder / 'model.stcm')"
WORKER = """
from npu.compiler.options import CompileOptions
from serving.models.compile_cache import compiled_file
from serving.repository.spec import Source
compiled_file(Source(model), CompileOptions(precision), folder / "cache").path.unlink()
"""
# With whether its weights are external data, and its precision.
CASES = {
    "Dense layers": (large_models.layers, False, "fp32"),
    "Dense layers, external": (large_models.layers, True, "fp16"),
    "Layers in Constant nodes": (large_models.constant_nodes, False, "fp16"),
    "Layers with a general graph": (large_models.tied_axes, False, "fp32"),
    "FP16 through Cast and Transpose": (large_models.transposed_halves, True, "fp32"),
    "One embedding table": (large_models.one_table, False, "fp32"),
    "One embedding table, external": (large_models.one_table, True, "fp16"),
    "One matrix through Transpose": (large_models.one_matrix, True, "fp32"),
    "One matrix through DequantizeLinear": (large_models.one_quantised_matrix, False, "fp32"),
}


def high_water_bytes(status):
    return 1024 * int(status.split("VmHWM:")[1].split()[0])


class Trial:
    """One generated model, in Triton's layout, and the peaks measured for it."""

    def __init__(self, repository, size_bytes, write, is_external, precision):
        self.folder, self.precision = Path(repository, ".work"), precision
        self.model = Path(repository, "large/1/model.onnx")
        self.model.parent.mkdir(parents=True)
        self.folder.mkdir()
        self.feeds = large_models.save(write, size_bytes, self.model, is_external)
        self.size_bytes = sum(each.stat().st_size for each in self.model.parent.iterdir())
        np.savez(self.folder / "feeds", **self.feeds)
        self.peer_bytes = self.peak_bytes(PEER)
        self.expected = np.load(self.folder / "answer.npy")

    def peak_bytes(self, code, model=None):
        names = f"folder, model, precision = Path({str(self.folder)!r}), *sys.argv[1:]"
        script = f"import sys; from pathlib import Path; {names}\n{code}{PRINT_PEAK}"
        command = [sys.executable, "-c", script, model or self.model, self.precision]
        return high_water_bytes(subprocess.check_output(command, text=True))

    def session_bytes(self, model=None):
        peak_bytes = self.peak_bytes(SESSION, model)
        assert_close([np.load(self.folder / "answer.npy")], [self.expected], self.precision)
        return peak_bytes

    def own_peaks(self):
        saved = self.folder / "model.stcm"
        peaks = [self.session_bytes(), self.peak_bytes(COMPILE), self.session_bytes(saved)]
        self.size_bytes = max(self.size_bytes, saved.stat().st_size)
        saved.unlink()
        return [*peaks, self.peak_bytes(WORKER)]

    def daemon_bytes(self):
        with daemon_of(self.folder.parent, "--precision", self.precision) as daemon:
            answers = list(daemon.infer("large", self.feeds).values())
            assert_close(answers, [self.expected], self.precision)
            return high_water_bytes(Path(f"/proc/{daemon.process.pid}/status").read_text())

    def figure(self, peak_bytes):
        return f"{peak_bytes / MIB:,.0f} MiB, {peak_bytes / self.size_bytes:.2f}"


def row(name, size_bytes, case, is_served, verdicts):
    with tempfile.TemporaryDirectory() as repository:
        trial = Trial(repository, size_bytes, *case)
        peaks = trial.own_peaks() + ([trial.daemon_bytes()] if is_served else [])
    verdicts.append(max(peaks) <= 1.3 * trial.size_bytes + 300e6)
    return name, trial.precision, *map(trial.figure, [trial.peer_bytes, *peaks])


def main(usual_mib=512, huge_mib=3072):
    headings = ("Precision", "ONNX Runtime", "A session", "Compile and save", "A session of that")
    headings, verdicts = (*headings, "The daemon's worker"), []
    rows = (row(name, usual_mib * MIB, case, False, verdicts) for name, case in CASES.items())
    table((f"{usual_mib:,} MiB of weights", *headings), rows)
    huge = row("Dense layers", huge_mib * MIB, (large_models.layers, True, "fp32"), True, verdicts)
    table((f"{huge_mib:,} MiB, external", *headings, "The daemon"), [huge])
    print(bar("At most 1.3 times the weights plus 300 MB", all(verdicts)))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
