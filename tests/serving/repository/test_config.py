import re

import pytest
from google.protobuf import json_format, text_format
from tritonclient.grpc import model_config_pb2

from npu.errors import ModelError
from serving.core.config import Batching, ModelConfig, QueuePolicy, TensorConfig
from serving.core.options import ModelOptions
from serving.repository.config import PARAMETERS
from serving.repository.config_file import IGNORED_FIELDS, REFUSED_FIELDS
from tests.support.paths import REPOSITORY

WRITTEN_FOR_A_GPU = """\
# A classifier of text
name: "m"
platform: "onnxruntime_onnx"
max_batch_size: 8
input [
  { name: "ids", data_type: TYPE_INT64, dims: [ -1 ], optional: false }
]
output [
  { name: "score", data_type: TYPE_FP32, dims: [ 1 ], reshape: { shape: [ ] } }
]
dynamic_batching {
  preferred_batch_size: [ 8, 4 ]
  max_queue_delay_microseconds: 500  # Half a millisecond
  priority_levels: 3
  default_priority_level: 2
  default_queue_policy { max_queue_size: 16 default_timeout_microseconds: 2000000 }
}
instance_group [ { count: 2, kind: KIND_GPU, gpus: [ 0, 1 ] } ]
optimization { execution_accelerators { gpu_execution_accelerator: [ {
  name: "tensorrt"
  parameters { key: "precision_mode" value: "FP16" }
} ] } }
parameters { key: "intra_op_thread_count" value: { string_value: "1" } }
parameters { key: "precision" value: { string_value: "fp32" } }
model_transaction_policy { decoupled: false }
model_warmup [ {
  batch_size: 4
  inputs { key: "ids" value: { data_type: TYPE_INT64 dims: [ 128 ] zero_data: true } }
} ]
"""

TENSOR = '{ name: "x" data_type: TYPE_FP32 dims: 3 }'

ITS_MEANING = ModelConfig(
    max_batch_size=8,
    inputs=(TensorConfig("ids", "INT64", (-1,)),),
    outputs=(TensorConfig("score", "FP32", (1,), reshape=()),),
    batching=Batching((4, 8), 0.0005),
    queue=QueuePolicy(16, 2.0, callers_set_timeout=False, priority_levels=3, default_priority=2),
    options=ModelOptions(precision="fp32"),
    warmup_shapes=({"ids": (4, 128)},),
)


@pytest.fixture
def read(repository, write):
    write("m/1/model.onnx")

    def read_spec(pbtxt, config_json=None):
        write("m/config.pbtxt", pbtxt)
        return repository.read("m", config_json)

    return read_spec


def test_a_file_written_for_a_gpu_on_windows_works_with_warnings(read):
    spec = read("\ufeff" + WRITTEN_FOR_A_GPU.replace("\n", "\r\n"))
    assert spec.config == ITS_MEANING
    assert [re.search(r"pbtxt:(.*) is ignored", each)[1] for each in spec.warnings] == [
        "18: instance_group",
        "19: optimization",
        '23: parameter "intra_op_thread_count"',
    ]


@pytest.mark.parametrize(
    ("meant", "keys"),
    [
        ("precision", ["precison", "Precision", "presicion", "persision", "recision"]),
        ("strict_fp16", ["strictFp16", "strict-fp16", "fp16_strict", "strict_f16", "strict"]),
        ("keep_fp32", ["keepFp32", "keep_fp23", "keep_fp16", "KEEP_FP32 "]),
        ("clusters", ["cluster", "clustres"]),
        ("source", ["soruce", "sources"]),
        ("sha256", ["SHA-256", "sha265"]),
    ],
)
def test_a_misspelt_parameter_is_an_error(read, meant, keys):
    for key in keys:
        with pytest.raises(ModelError, match=f'pbtxt:2: .*"{key}": did you mean "{meant}"'):
            read(f'\nparameters {{ key: "{key}" value {{ string_value: "x" }} }}')


def test_parameters_for_other_programs_only_warn(read):
    keys = [
        *("execution_mode", "inter_op_thread_count", "enable_mem_arena", "enable_mem_pattern"),
        *("cudnn_conv_algo_search", "memory.enable_memory_arena_shrinkage", "precision_mode"),
        *("metadata", "revision", "version", "classes", "resource", "stride", "shape", ""),
    ]
    spec = read("".join(f'parameters {{ key: "{key}" value {{}} }}' for key in keys))
    assert len(spec.warnings) == len(keys)


@pytest.mark.parametrize("snake_case", [True, False])
def test_json_takes_the_place_of_the_file(read, snake_case):
    message = text_format.Parse(WRITTEN_FOR_A_GPU, model_config_pb2.ModelConfig())
    text = json_format.MessageToJson(
        message, preserving_proto_field_name=snake_case, always_print_fields_with_no_presence=True
    )
    assert read("broken", text).config == ITS_MEANING


@pytest.mark.parametrize(
    ("text", "max_batch_size", "batching"),
    [
        ('backend: "onnxruntime" runtime: "libtriton_onnxruntime.so"', None, Batching()),
        ("dynamic_batching {}", None, Batching()),
        ("max_batch_size: 4", 4, Batching()),
        (f"max_batch_size: 4 input {TENSOR}", 4, Batching()),
        (f"max_batch_size: 4 input {TENSOR} output {TENSOR}", 4, None),
        ("max_batch_size: 0 dynamic_batching {}", 0, None),
        (f"input {TENSOR}", 0, None),
    ],
)
def test_what_a_file_leaves_out_is_as_in_triton(read, text, max_batch_size, batching):
    config = read(text).config
    assert (config.max_batch_size, config.batching) == (max_batch_size, batching)


def test_a_warmup_of_an_unbatched_model_has_no_batch_axis(read):
    text = 'max_batch_size: 0 model_warmup { batch_size: 1 inputs { key: "x" value { dims: 3 } } }'
    assert read(text).config.warmup_shapes == ({"x": (3,)},)


def test_requests_that_were_to_be_delayed_are_not_rejected(read):
    policy = "timeout_action: DELAY default_timeout_microseconds: 5 allow_timeout_override: true"
    spec = read(f"dynamic_batching {{ default_queue_policy {{ {policy} }} }}")
    assert spec.config.queue == QueuePolicy(callers_set_timeout=False)
    assert "timeout_action is ignored" in spec.warnings[0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("sequence_batching { iterative_sequence: true }", "iterative_sequence is not supported"),
        ('ensemble_scheduling { step { model_namespace: "a" } }', "model_namespace is not supp"),
        ("model_transaction_policy { decoupled: True }", "decoupled is not supported"),
        ("batch_input [ { kind: BATCH_ELEMENT_COUNT } ]", "batch_input is not supported"),
        ("input { allow_ragged_batch: true }", "allow_ragged_batch is not supported"),
        ('runtime: "model.py"', 'runtime "model.py" is not supported'),
        ('platform: "tensorrt_plan"', 'platform "tensorrt_plan" is not supported'),
        ('name: "other"', 'name: expected "m"'),
        ("max_batch: 4", 'unknown field "max_batch"'),
        ("instance_group { cuont: 1 }", 'unknown field "cuont"'),
        ("max_batch_size: many", "many"),
        ("max_batch_size: -1", "expected 0 or more"),
        ("dynamic_batching {", 'Expected "}"'),
        ('input { name: "x" data_type: 99 }', 'input "x": data_type 99 is not'),
        ('input { name: "x" }', "no data_type"),
        ("input { data_type: TYPE_BOOL }", "no name"),
        ('input [{ name: "x" data_type: TYPE_BOOL }, { name: "x" }]', "listed twice"),
        ('input { name: "x" data_type: TYPE_BOOL dims: -2 }', "sizes, or -1 for any"),
        ('input { name: "x" data_type: TYPE_BOOL dims: 4 reshape { shape: 3 } }', "differ in size"),
        ('output { name: "y" data_type: TYPE_BOOL label_filename: "l" }', 'has no file "l"'),
        ("max_batch_size: 4 dynamic_batching { preferred_batch_size: 8 }", "from 1 to max_batch"),
        ("dynamic_batching { priority_levels: 2 }", "default_priority_level: expected 1 to"),
        ("version_policy { specific { versions: 7 } }", "chooses no version of [1]"),
        ("version_policy { latest {} }", "chooses no version"),
        ("max_batch_size: 2 model_warmup { batch_size: 3 }", "over max_batch_size"),
        ('model_warmup { inputs { key: "x" value { dims: -1 } } }', "positive dims"),
        ('parameters { key: "precision" value { string_value: "fp8" } }', 'got "fp8"'),
        ('parameters { key: "source" value { string_value: "../m.onnx" } }', "expected an hf://"),
        ('parameters { key: "sha256" value { string_value: "ab" } }', 'needs a "source"'),
    ],
)
def test_a_refusal_names_the_file_the_line_and_the_cause(read, line, cause):
    with pytest.raises(ModelError, match=f"m/config.pbtxt:3: .*{re.escape(cause)}"):
        read(f"# No optional input, and no other backend\n\n{line}")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[]", "expected a JSON object"),
        ('{"name": ', "line 1"),
        ('{"max_batch": 4}', 'unknown field "max_batch"'),
        ('{"dynamic_batching": {"delay": 4}}', 'unknown field "delay"'),
        ('{"input": 3}', "input"),
        ('{"batch_input": [{}]}', "batch_input is not supported"),
    ],
)
def test_broken_json_is_explained(read, text, cause):
    with pytest.raises(ModelError, match=f'the configuration of "m".*{cause}'):
        read("", text)


def test_a_file_in_another_encoding_is_explained(repository, write):
    write("m/config.pbtxt").write_bytes("\n# café".encode("latin-1"))
    with pytest.raises(ModelError, match=r"config.pbtxt is not UTF-8 text, at line 2"):
        repository.read("m")


def test_the_manual_has_every_field():
    manual = (REPOSITORY / "docs/serving/repository.md").read_text()
    fields = model_config_pb2.ModelConfig.DESCRIPTOR.fields_by_name
    names = [*fields, *REFUSED_FIELDS, *IGNORED_FIELDS, *PARAMETERS]
    assert [name for name in names if f"`{name}`" not in manual] == []
