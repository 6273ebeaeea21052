from npu.compiler.fourier.factors import LARGEST_RADIX, LONGEST
from npu.fft.plans import MAX_PLANNED_BYTES, MAX_PLANS
from tests.support.manuals import DOCS, run_manual


def test_the_manuals_code_runs():
    assert run_manual("programming/fft.md")["spectra"].shape == (2, 8001)


def test_the_manual_has_the_limits():
    page = (DOCS / "programming/fft.md").read_text()
    assert f"at most 2^{LONGEST.bit_length() - 1} points" in page
    assert f"prime factor above {LARGEST_RADIX}" in page
    assert f"The {MAX_PLANS} plans" in page
    assert f"{MAX_PLANNED_BYTES >> 20} MiB" in page
