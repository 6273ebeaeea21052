"""Fourier transforms on the card, with the arguments of `scipy.fft`.

Results are complex64 or float32. Besides scipy's arguments, each function takes `precision`:
"fp32", or "fp16" to store every stage in FP16. `workers` is the call's host threads, by default as
many as the process may use. The operand is never overwritten, whatever `overwrite_x` allows,
and `plan` is reserved, as it is in scipy.

`transforms` has the functions, and `plans` compiles and caches their programs.
"""

from npu.fft.transforms import (
    fft,
    fft2,
    fftn,
    ifft,
    ifft2,
    ifftn,
    irfft,
    irfft2,
    irfftn,
    rfft,
    rfft2,
    rfftn,
)

__all__ = [
    "fft",
    "fft2",
    "fftn",
    "ifft",
    "ifft2",
    "ifftn",
    "irfft",
    "irfft2",
    "irfftn",
    "rfft",
    "rfft2",
    "rfftn",
]
