"""The JIT's own tests, run by an aarch64 Python under qemu-user.

qemu refuses an instruction that its CPU lacks, but keeps the host's order of memory accesses.
"""

import compileall
import os
import platform
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.commands import missing
from tests.support.paths import REPOSITORY, TEST_CACHE

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(platform.machine() == "aarch64", reason="they run natively here"),
]

INSTALLED = TEST_CACHE / "aarch64"
C_LIBRARY = Path("/usr/aarch64-linux-gnu/lib")

# These make no kernels of their own.
OTHER_TESTS = ("test_aarch64.py", "test_disk_cache.py", "test_timing*.py")


class Cpu(NamedTuple):
    qemu_name: str
    part: int
    features: str


CPUS = {
    "cortex-a53": Cpu("cortex-a53", 0xD03, "fp asimd crc32"),
    "neoverse-n1": Cpu("neoverse-n1", 0xD0C, "fp asimd crc32 atomics asimddp"),
    "neoverse-v1": Cpu("max,sve256=on,pauth=off", 0xD40, "fp asimd crc32 atomics asimddp sve"),
}


def run_tests(cpu, folder, *flags):
    if not (
        shutil.which("qemu-aarch64") and C_LIBRARY.exists() and (INSTALLED / "recipe").exists()
    ):
        missing("install qemu-user and libc6-arm64-cross, and run scripts/install-aarch64")
    # qemu looks for every file in this folder first. Before 8.1, it has no cpuinfo of its own.
    (folder / "lib").symlink_to(C_LIBRARY)
    (folder / "proc").mkdir()
    (folder / "proc/cpuinfo").write_text(
        f"Features\t: {cpu.features}\nCPU implementer\t: 0x41\nCPU part\t: {cpu.part:#x}\n"
    )
    compileall.compile_dir(REPOSITORY / "npu", quiet=1)  # It would take seconds there.
    command = ["qemu-aarch64", "-L", folder, "-cpu", cpu.qemu_name, INSTALLED / "python/bin/python"]
    command += ["-m", "pytest", "tests/emulator", f"--basetemp={folder / 'tests'}", *flags]
    command += ["-p", "no:cacheprovider", "-p", "pytest_timeout"]
    command += [f"--ignore-glob=*/{pattern}" for pattern in OTHER_TESTS]
    environment = {"PYTHONPATH": str(INSTALLED / "packages"), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(command, cwd=REPOSITORY, env=os.environ | environment, check=True)


def test_one_case_of_every_test_passes(tmp_path):
    # That one's FLOPs take qemu most of a minute. test_target.py has threads share a smaller model.
    slow = "tests/emulator/test_dispatch.py::test_any_number_of_threads_give_the_same_bits"
    run_tests(CPUS["neoverse-n1"], tmp_path, "-p", "tests.emulator.sampling", f"--deselect={slow}")


@pytest.mark.large
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("cpu", CPUS)
def test_every_test_passes(cpu, tmp_path):
    run_tests(CPUS[cpu], tmp_path)
