"""Spoils ONNX decoders. Those that compile must still be steps that can be stored and opened."""

import random

from hypothesis import strategies as st

from npu.errors import NpuError
from npu.runtime.loading.models import open_model
from tests.fuzz.onnx_mutations import mutated
from tests.support.onnx_decoders import grouped_decoder, plain_decoder, write_decoder


def spoil_and_compile(originals, folder, rng):
    (folder / "model.onnx").write_bytes(mutated(rng.choice(originals), {}, rng)[0])
    try:
        compiled = open_model(folder)
    except NpuError:
        return "refused"
    if not compiled.decoder:
        return "tensors"
    compiled.save(folder / "m.stcm")
    assert open_model(folder / "m.stcm").decoder == compiled.decoder
    return "compiled"


def test_a_spoiled_decoder_compiles_or_is_refused(fuzz, tmp_path):
    models = [plain_decoder(), plain_decoder(mask="table", merged=True, kept=True)]
    models += [grouped_decoder(), grouped_decoder(packed=False, positions=True, sink=True)]
    originals = [each.SerializeToString() for each in models]
    write_decoder(tmp_path, models[0])
    reached = fuzz(
        lambda seed: spoil_and_compile(originals, tmp_path, random.Random(seed)),
        st.binary(min_size=8, max_size=8),
        quick=60,
    )
    assert reached.keys() >= {"compiled", "refused"}
