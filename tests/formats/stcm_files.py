"""The .stcm files that earlier releases wrote, and their sections.

Every later release must run them, so never edit one or write it anew. Each in a folder has an .npz
file beside it, with its inputs and the outputs that ONNX Runtime gave for its source.
"""

import struct
from pathlib import Path

import numpy as np

from npu.isa.storage import stcm

FILES = sorted(Path(__file__).parent.glob("stcm-*/*.stcm"))
WITH_KERNELS = Path(__file__).parent / "kernels-1.stcm"
WITH_EDGE = Path(__file__).parent / "edge-3.stcm"
WITH_GENERAL_KERNELS = Path(__file__).parent / "general-kernels-4.stcm"
DECODERS = sorted(Path(__file__).parent.glob("decoders-*/*.stcm"))  # See write_decoders.py.
EVERY_FILE = sorted(Path(__file__).parent.rglob("*.stcm"))


def format_of(path):
    return struct.unpack_from("<I", path.read_bytes(), len(stcm.MAGIC))[0]


def sections_of(path):
    return {k: v.tobytes() for k, v in stcm.read(np.fromfile(path, np.uint8)).items()}


def tensors_of(path, infos):
    with np.load(path.with_suffix(".npz")) as tensors:
        return {info.name: tensors[info.name] for info in infos}
