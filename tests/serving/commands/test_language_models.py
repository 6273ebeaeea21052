"""`stc serve` of a language model: its flags, what it prints, its metadata and its metrics."""

import json
import shlex
import subprocess
import urllib.error
import urllib.request

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from serving.api.kserve.generation import OUTPUT_DATATYPES, Inputs
from serving.digits import MODEL_PATH
from serving.models.model_control import ControlMode
from serving.repository.reporting import reported_config
from tests.support.checkpoints import write_checkpoint
from tests.support.daemons import FREE_PORTS, STC, only_error, scrape, serve, stc
from tests.support.serving.generating import put_language_model
from tests.support.serving.rig import running_server

VLLM_TYPES = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc cache_config_info",
    "counter": "prompt_tokens generation_tokens request_success num_preemptions "
    "prefix_cache_queries prefix_cache_hits",
    "histogram": "request_prompt_tokens request_generation_tokens request_queue_time_seconds "
    "time_to_first_token_seconds inter_token_latency_seconds e2e_request_latency_seconds",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="module")
def writer(folder):
    """It has answered one request, of 3 tokens, with 5."""
    with serve(folder, "--kv-cache-tokens=100", "--vllm-metrics", "--threads=1") as daemon:
        body = {"model": "tiny", "prompt": [5, 6, 7], "max_tokens": 5, "ignore_eos": True}
        post(f"http://{daemon.http_address}/v1/completions", json.dumps(body))
        yield daemon


def post(url, body, **headers):
    headers = {"Content-Type": "application/json"} | headers
    return json.loads(scrape(urllib.request.Request(url, body.encode(), headers)))


def test_the_command_that_it_prints_gets_an_answer(folder, tmp_path):
    command = [STC, "serve", folder, *FREE_PORTS, "--cache-dir", tmp_path, "--settle-time=0"]
    with subprocess.Popen([*command, "--host=*"], stdout=subprocess.PIPE, text=True) as process:
        try:
            model, example = process.stdout.readline(), process.stdout.readline()
            assert model.startswith("model    tiny (context: 256 tokens")
            _, curl, url, _, _, _, body = shlex.split(example)
            assert (curl, url[:17]) == ("curl", "http://127.0.0.1:")
            assert post(url, body)["object"] == "chat.completion"
        finally:
            process.kill()


def test_it_looks_like_tritons_vllm_backend_and_hides_its_tensors(writer):
    metadata = writer.client.get_model_metadata("tiny")
    text_input, text_output = metadata.inputs[0], metadata.outputs[0]
    assert (text_input.name, text_input.datatype, text_input.shape) == ("text_input", "BYTES", [1])
    assert (text_output.name, text_output.datatype) == ("text_output", "BYTES")
    assert {each.name: each.datatype for each in metadata.outputs} == OUTPUT_DATATYPES
    assert {x.name for x in metadata.inputs} - {*Inputs.__struct_fields__} == {
        "sampling_parameters"
    }
    config = writer.client.get_model_config("tiny").config
    assert (metadata.platform, config.backend, config.max_batch_size) == ("vllm", "vllm", 0)
    assert config.model_transaction_policy.decoupled
    assert [each.name for each in config.input if not each.optional] == ["text_input"]
    assert "logits" not in f"{metadata}{config}"
    assert writer.client.is_model_ready("tiny")
    (statistics,) = writer.client.get_inference_statistics("tiny").model_stats
    assert statistics.inference_count == statistics.inference_stats.success.count == 1
    with pytest.raises(InferenceServerException, match=r"INVALID_ARGUMENT.*language model"):
        writer.infer("tiny", {"tokens": np.zeros((1, 1), np.int32)})


@pytest.mark.anyio
async def test_its_reported_configuration_loads_back(tmp_path):
    def reported():
        return reported_config(rig.local.spec("lm"), rig.local.loaded("lm", "").interface, True)

    put_language_model(tmp_path, "lm", kv_cache_tokens=64)
    async with running_server(tmp_path, ControlMode.EXPLICIT) as rig:
        await rig.control.load("lm")
        await rig.control.load("lm", json.dumps(first := reported()))
        assert reported() == first
        assert rig.local.loaded("lm", "").generator.context_length == 64


def test_vllms_metrics_have_its_names_types_labels_and_buckets(writer):
    families = text_string_to_metric_families(writer.scrape())
    found = {each.name: each for each in families if each.name.startswith("vllm:")}
    assert {name: each.type for name, each in found.items()} == {
        f"vllm:{name}": kind for kind, names in VLLM_TYPES.items() for name in names.split()
    }
    for name, labels, value in [
        ("prompt_tokens_total", {}, 3),
        ("generation_tokens_total", {}, 5),
        ("request_success_total", {"finished_reason": "length"}, 1),
        ("request_prompt_tokens_bucket", {"le": "2.0"}, 0),
        ("request_prompt_tokens_bucket", {"le": "5.0"}, 1),
        ("request_generation_tokens_bucket", {"le": "5.0"}, 1),
        ("time_to_first_token_seconds_bucket", {"le": "2560.0"}, 1),
        ("inter_token_latency_seconds_count", {}, 4),
        ("cache_config_info", {"block_size": "32", "num_gpu_blocks": "16"}, 1),
    ]:
        assert writer.metric(f"vllm:{name}", model_name="tiny", **labels) == value, name
    assert found["vllm:inter_token_latency_seconds"].samples[0].labels["le"] == "0.01"


def test_the_endpoint_picker_finds_its_gauges_on_the_http_port_if_asked_for(writer, daemon):
    page = scrape(f"http://{writer.http_address}/metrics")
    found = {each.name: each.samples[0].value for each in text_string_to_metric_families(page)}
    names = [f"vllm:{name}" for name in VLLM_TYPES["gauge"].split()]
    assert found == dict(zip(names, [0, 0, 0, 1], strict=True))
    assert "vllm:" not in daemon.scrape()
    with pytest.raises(urllib.error.HTTPError, match="404"):
        scrape(f"http://{daemon.http_address}/metrics")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([MODEL_PATH, "--weights=int8"], "only a language model's weights"),
        (["--model-repository=.", "--kv-cache-tokens=64"], "need a MODEL"),
        ([MODEL_PATH, "--weights=int2"], "int8 or int4"),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(arguments, complaint, tmp_path):
    result = stc("serve", *arguments, *FREE_PORTS, "--cache-dir", tmp_path, "--settle-time=0")
    assert complaint in only_error(result)
