"""Spoils .stcm files and repairs their checksums. Those that open are run, against guard pages."""

import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import strategies as st

import npu
from npu.compiler.general import breaks_ties
from npu.runtime.programs.signature import Signature
from tests.formats.stcm_files import (
    DECODERS,
    FILES,
    WITH_EDGE,
    WITH_KERNELS,
    sections_of,
    tensors_of,
)
from tests.fuzz.child import SMALL_CARD, child_process
from tests.fuzz.stcm_mutations import mutated
from tests.fuzz.stcm_uses import use
from tests.support.onnx_models import normal

pytestmark = pytest.mark.slow


def original(path, folder):
    """A kept file's sections, with programs of this release; and its inputs."""
    compiled = npu.compile(path)
    signature = Signature(compiled.graph)
    feeds = {"x": normal(3, 32)} if path == WITH_KERNELS else tensors_of(path, signature.inputs)
    shapes = {name: tensor.shape for name, tensor in feeds.items()}
    if compiled.graph.is_straight_line and not breaks_ties(compiled.graph, shapes):
        program = compiled.lower(dict(signature.check_tensors(feeds)), SMALL_CARD)
        compiled = replace(compiled, programs=(program,))
    compiled.save(folder / path.name)
    return sections_of(folder / path.name), feeds


def spoil_and_use(call, originals, path, seed):
    rng = random.Random(seed)
    sections, feeds = rng.choice(originals)
    path.write_bytes(mutated(sections, rng))
    return call(use, path, feeds, rng)


@pytest.fixture
def call(use_card):
    use_card(SMALL_CARD)
    with child_process() as call:
        yield call


def test_a_spoiled_file_runs_or_is_refused(fuzz, call, tmp_path):
    originals = [original(path, tmp_path) for path in (*FILES, WITH_KERNELS)]
    originals.append((sections_of(WITH_EDGE), {"x": normal(2, 2), "s": np.array(["a", "b"])}))
    originals += [(sections_of(path), {}) for path in DECODERS]
    reached = fuzz(
        lambda seed: spoil_and_use(call, originals, tmp_path / "spoiled.stcm", seed),
        st.binary(min_size=8, max_size=8),
        quick=70,
    )
    assert reached.keys() > {"damaged", "ran"}
