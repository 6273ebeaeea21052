"""An ONNX decoder's step gives ONNX Runtime's logits, however sequences share steps and blocks."""

import json
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import TensorProto

import npu
from npu.compiler.ir.primitives import Contract, PagedAttention
from npu.compiler.options import CompileOptions
from npu.errors import InputError, ModelError
from npu.isa import dims
from npu.runtime.load import load_model
from npu.runtime.loading.checksum import HashedModel
from npu.runtime.loading.models import open_model
from npu.runtime.loading.selection import select_model
from npu.runtime.programs import cache as program_cache
from npu.sources.bundle import LocalFolder
from tests.support.checkpoints import CONTEXT_LENGTH, VOCABULARY, write_checkpoint
from tests.support.file_servers import files_of, hub_server
from tests.support.onnx_decoders import (
    KV_HEADS,
    PASTS,
    SIZE,
    WIDTH,
    grouped_decoder,
    logits_in_shared_steps,
    oracle_logits,
    plain_decoder,
    write_decoder,
)
from tests.support.onnx_models import TOLERANCE, normal, oracle_session, relative_error

DECODERS = {
    "plain": plain_decoder,
    "window": partial(plain_decoder, mask="window"),
    "merged": partial(plain_decoder, mask="table", merged=True, kept=True),
    "half": partial(plain_decoder, np.float16),
    "grouped": grouped_decoder,
    "grouped half": partial(grouped_decoder, np.float16, packed=False, scale=0.1),
    "grouped window": partial(
        grouped_decoder, positions=True, local_window_size=9, rotary_interleaved=1
    ),
    "soft cap": partial(grouped_decoder, softcap=1.5, local_window_size=40),
    "sink": partial(grouped_decoder, sink=True),
}


def sequences_of(*lengths):
    return [np.random.default_rng(n).integers(VOCABULARY, size=n).tolist() for n in lengths]


def loaded(folder, **options):
    compiled = open_model(folder, CompileOptions(**options))
    model = load_model(compiled, threads=1)
    model.warm()
    return model, compiled.decoder


def check(model, decoder, session, sequences, lengths, tolerance=TOLERANCE["fp32"]):
    found = logits_in_shared_steps(model, decoder, sequences, lengths)
    for tokens, logits in zip(sequences, found, strict=True):
        expected = oracle_logits(session, tokens)
        np.testing.assert_allclose(logits, expected, atol=tolerance * abs(expected).max())


@pytest.mark.parametrize("name", DECODERS)
def test_one_program_gives_the_logits_of_sequences_of_any_lengths(name, tmp_path, monkeypatch):
    proto = DECODERS[name]()
    model, decoder = loaded(write_decoder(tmp_path, proto))
    monkeypatch.delattr(program_cache, "_looped")  # Nothing more is compiled.
    tolerance = TOLERANCE["fp16" if "half" in name else "fp32"]
    sequences = sequences_of(5, 32, 69, CONTEXT_LENGTH)
    check(model, decoder, oracle_session(proto), sequences, [3, 1, 1], tolerance)


@pytest.mark.parametrize("name", ["merged", "soft cap"])
def test_padding_shows_in_no_step(name, tmp_path):
    proto = DECODERS[name]()
    model, decoder, session = *loaded(write_decoder(tmp_path, proto)), oracle_session(proto)

    @settings(max_examples=15)
    @given(st.lists(st.integers(0, 70), min_size=1, max_size=3), st.integers(1, 33))
    def check_step(starts, length):
        check(model, decoder, session, sequences_of(*(x + length for x in starts)), [length])

    check_step()


@pytest.mark.parametrize("name", ["merged", "half", "grouped"])
def test_only_the_chosen_rows_meet_the_output_matrix(name, tmp_path):
    graph = open_model(write_decoder(tmp_path, DECODERS[name]())).graph
    products = [x.shape for x in graph.nodes if isinstance(x.op, Contract)]
    assert [x for x in products if x[-1] == VOCABULARY] == [(dims.symbol("rows"), VOCABULARY)]
    assert graph.has(PagedAttention) == (name == "grouped")


def test_a_checkpoint_wins_unless_its_architecture_is_unknown(tmp_path, monkeypatch):
    folder = write_decoder(tmp_path / "m", plain_decoder(), "onnx/decoder_model_merged.onnx")
    with hub_server(tmp_path, monkeypatch) as hub:
        for model_type, is_checkpoint in (("llama", True), ("phi3", False)):
            hub.publish(files_of(write_checkpoint(folder, model_type=model_type), "acme/tiny"))
            assert open_model("hf://acme/tiny").graph.has(PagedAttention) == is_checkpoint


def test_genai_config_names_the_file_and_its_tensors_and_a_saved_model_generates(tmp_path):
    proto = grouped_decoder()
    usual = npu.TextGenerator(write_decoder(tmp_path / "usual", proto), threads=1)
    for names in (node.input for node in proto.graph.node):
        names[:] = [x.replace("past_key_values.", "kv") for x in names]
    for info in proto.graph.input:
        info.name = info.name.replace("past_key_values.", "kv")
    inputs = {"past_key_names": "kv%d.key", "past_value_names": "kv%d.value"}
    folder = write_decoder(tmp_path / "own", proto, "cpu/tiny.onnx", head_size=SIZE, inputs=inputs)
    npu.compile(folder).save(tmp_path / "m.stcm")
    saved = npu.TextGenerator(tmp_path / "m.stcm", threads=1)
    first, second = (
        "".join(x.generate("Hello", max_tokens=8, temperature=0)) for x in (usual, saved)
    )
    assert first == second != ""


def test_the_checksum_covers_external_data(tmp_path):
    def sha256():
        hashed = HashedModel.read(select_model(LocalFolder(tmp_path)))
        hashed.close()
        return hashed.sha256()

    write_decoder(tmp_path, plain_decoder(), "onnx/model.onnx")
    before = sha256()
    with (tmp_path / "onnx/weights").open("r+b") as file:
        file.write(bytes(4))
    assert sha256() != before


def test_the_context_is_no_longer_than_the_models_tables(tmp_path):
    for name, configured, expected in (("grouped", 4096, CONTEXT_LENGTH), ("plain", 100, 96)):
        folder = write_decoder(tmp_path / name, DECODERS[name]())
        config = json.loads((folder / "config.json").read_text())
        config["max_position_embeddings"] = configured
        (folder / "config.json").write_text(json.dumps(config))
        assert open_model(folder).decoder.context_length == expected


def test_float_weights_can_be_quantised(tmp_path):
    folder, (tokens,) = write_decoder(tmp_path, proto := grouped_decoder()), sequences_of(20)
    (logits,) = logits_in_shared_steps(*loaded(folder, weights="int8"), [tokens], [1])
    assert 1e-4 < relative_error(logits, oracle_logits(oracle_session(proto), tokens)) < 2e-2


def test_the_output_matrix_keeps_8_bits_behind_a_bias_and_a_cap(tmp_path):
    graph = npu.compile(write_decoder(tmp_path, grouped_decoder()), weights="int4").graph
    products = [node for node in graph.nodes if isinstance(node.op, Contract)]
    sizes = [8 * x.inputs[1].value.nbytes / (x.inputs[0].shape[-1] * x.shape[-1]) for x in products]
    assert sizes == [4.5] * 4 + [8.5]


def four_bit(m, x):
    codes = np.random.default_rng(0).integers(256, size=(2 * WIDTH, 2, 16), dtype=np.uint8)
    sizes = {"K": WIDTH, "N": 2 * WIDTH, "bits": 4, "block_size": 32, "domain": "com.microsoft"}
    return m.Slice(m.MatMulNBits(x, codes, normal(4 * WIDTH) / 30, **sizes), [0], [WIDTH], [2])


def test_quantised_weights_run_as_they_are(tmp_path):
    folder = write_decoder(tmp_path, proto := grouped_decoder(edit=four_bit))
    check(*loaded(folder), oracle_session(proto), sequences_of(3, 40), [1])
    with pytest.raises(InputError, match="quantised already"):
        npu.compile(folder, weights="int4")


def dynamically_quantised(m, x):
    return m.DequantizeLinear(*m.DynamicQuantizeLinear(x, outputs=3))


def by_length(m, x):
    return m.Mul(x, m.Cast(m.Gather(m.Shape("attention_mask"), 1), to=TensorProto.FLOAT))


def if_long(m, x):
    arms = [m.subgraph(lambda m, kind=kind: [m.node(kind, x)]) for kind in ("Neg", "Abs")]
    is_long = m.Greater(m.Gather(m.Shape("attention_mask"), 1), 100)
    return m.If(is_long, then_branch=arms[0], else_branch=arms[1])


def with_input(name):
    return lambda m, x: m.Add(x, m.input(name, [WIDTH]))


def edited(change, make=plain_decoder):
    def build():
        change((model := make()).graph)
        return model

    return build


def axis_of(name, axis, size):
    def change(graph):
        (info,) = (each for each in graph.input if each.name == name)
        info.type.tensor_type.shape.dim[axis].dim_value = size

    return edited(change)


def swap_presents(graph):
    graph.node[-1].input[0], graph.node[-2].input[0] = (graph.node[n].input[0] for n in (-2, -1))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(plain_decoder, positions=False), 'does not use the input "position_ids"'),
        (partial(plain_decoder, mask="none"), 'does not use the input "attention_mask"'),
        (partial(plain_decoder, mask="padding", merged=True), "no causal mask"),
        (partial(plain_decoder, edit=dynamically_quantised), "mixes the sequences"),
        (partial(plain_decoder, edit=by_length), "depends on the length of the padded past"),
        (partial(plain_decoder, edit=if_long), "branches, loops"),
        (partial(plain_decoder, edit=with_input("encoder_hidden_states")), "encoder-decoder"),
        (partial(plain_decoder, edit=with_input("pixels")), 'input "pixels" is not one of'),
        (partial(plain_decoder, edit=lambda m, x: m.Slice(x, [-1], [9999], [1])), "last token"),
        (partial(plain_decoder, np.float64), "may not be FP64"),
        (axis_of("input_ids", 1, 1), "for any batch and length"),
        (axis_of(PASTS[1], 1, KV_HEADS + 1), "layers differ in their number of KV heads"),
        (edited(swap_presents), '"present.1.key" is not its past with the new tokens'),
        (edited(swap_presents, grouped_decoder), "is not its past with the new tokens"),
        (partial(grouped_decoder, edit=by_length), "outside GroupQueryAttention"),
        (partial(grouped_decoder, causal=0), "must be causal"),
        (partial(grouped_decoder, kv_num_heads=1), "GroupQueryAttention"),
    ],
)
def test_what_could_write_the_wrong_text_is_rejected_by_name(tmp_path, make, message):
    with pytest.raises(ModelError, match=f'{message}.*name its file, "model.onnx"'):
        open_model(write_decoder(tmp_path, make()))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"decoder": {"filename": "../model.onnx"}}, "outside its folder"),
        ({"decoder": {"filename": "other.onnx"}}, 'no "other.onnx", which genai_config.json'),
        ({"decoder": {"head_size": 2**40}}, "cannot read genai_config.json"),
        ({"decoder": {"head_size": 4096}, "context_length": 9}, "head size must be 1 to 1024"),
        ({"decoder": {"head_size": SIZE}}, "context length is unknown"),
        ({"encoder": {}}, "encoder-decoder"),
    ],
)
def test_a_mistake_in_genai_config_is_named(tmp_path, model, message):
    write_decoder(tmp_path, grouped_decoder(), head_size=SIZE)
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": model}))
    with pytest.raises(ModelError, match=message):
        open_model(tmp_path)
