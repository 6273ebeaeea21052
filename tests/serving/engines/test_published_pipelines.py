"""The manual's ensemble and stateful model, and the examples' NPUModels, with published weights."""

import io
import random
import shutil
from contextlib import closing
from importlib.metadata import distribution
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import skimage.data
import tritonclient.grpc
import tritonclient.http
import yaml
from huggingface_hub import hf_hub_download
from PIL import Image

import npu
from npu.sources.policy import UNRESTRICTED
from serving.k8s.npu_model import NpuModel
from serving.models.reconciler import Goal
from tests.support import published
from tests.support.daemons import serve, triton_inputs
from tests.support.manuals import code_blocks, run_manual
from tests.support.onnx_models import TOLERANCE
from tests.support.paths import EXAMPLES
from tests.support.serving.pipelines import put_config
from tests.support.serving.rig import running_server, until

pytestmark = pytest.mark.model


def test_silero_serves_fifty_interleaved_sequences_each_as_onnx_runtime_does(tmp_path):
    path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    ((_, config),) = code_blocks("serving/sequences.md", "protobuf")
    put_config(tmp_path, "silero", config)
    (tmp_path / "silero/1").mkdir()
    shutil.copy(path, tmp_path / "silero/1/model.onnx")
    oracle, rng = onnxruntime.InferenceSession(str(path)), random.Random(0)
    sound = np.float32(np.concatenate([np.zeros(16_000), published.spoken(published.SENTENCES[3])]))
    alone = npu.InferenceSession(path, threads=1)

    def speech(session, own):
        state, found = np.zeros((2, 1, 128), np.float32), []
        for each in own:
            chance, state = session.run(
                None, {"input": each, "state": state, "sr": np.array(16_000)}
            )
            found.append(chance.item())
        return found

    chunks = {}
    for name in [*range(1, 26), *(f"call {n}" for n in range(25))]:
        starts = np.arange(rng.randint(10, 40)) * 512 + rng.randrange(len(sound) // 2)
        chunks[name] = [sound[None, x : x + 576] for x in starts]
    order = [name for name, own in chunks.items() for _ in own]
    rng.shuffle(order)
    results, sent, found = SimpleQueue(), dict.fromkeys(chunks, 0), {name: [] for name in chunks}
    with serve("--model-repository", tmp_path, "--threads=1") as daemon:
        daemon.client.start_stream(lambda result, error: results.put(error or result))
        for name in order:
            inputs = triton_inputs({"input": chunks[name][sent[name]], "sr": np.int64([16_000])})
            sent[name] += 1
            flags = {
                "sequence_start": sent[name] == 1,
                "sequence_end": sent[name] == len(chunks[name]),
            }
            daemon.client.async_stream_infer("silero", inputs, sequence_id=name, **flags)
        for name in order:
            found[name].append(results.get(timeout=120).as_numpy("output").item())
        assert daemon.metric("stc_serving_stateful_sequence_ends_total", reason="finished") == 50
        own = [triton_inputs({"input": x, "sr": np.int64([16_000])}) for x in chunks[1]]
        last = run_manual("serving/sequences.md", client=daemon.client, chunks=own)["speech"]
        assert last.item() == found[1][-1]
    assert found == {name: speech(alone, own) for name, own in chunks.items()}
    everything = np.concatenate([speech(oracle, own) for own in chunks.values()])
    assert everything.min() < 0.1 < 0.9 < everything.max()
    errors = np.abs(np.concatenate(list(found.values())) - everything)
    print(f"silero: {len(order)} requests, largest error {errors.max():.1e}")
    assert errors.max() < TOLERANCE["fp32"]


def test_resnet_goes_from_a_jpeg_to_transformers_labels_for_tritonclient(tmp_path):
    from transformers import AutoConfig, AutoImageProcessor

    configs = [text for _, text in code_blocks("serving/ensembles.md", "protobuf")]
    for name, config in zip(("classify", "preprocess", "resnet"), configs, strict=True):
        put_config(tmp_path, name, config)
        (tmp_path / name / "1").mkdir()
    shutil.copy(published.resnet50_path(), tmp_path / "resnet/1/model.onnx")
    settings = hf_hub_download(published.RESNET50, "preprocessor_config.json")
    shutil.copy(settings, tmp_path / "preprocess/1")
    labels = AutoConfig.from_pretrained(published.RESNET50).id2label
    (tmp_path / "resnet/labels.txt").write_text("\n".join(labels[n] for n in range(1000)))
    Image.fromarray(skimage.data.chelsea()).save(jpeg := io.BytesIO(), "JPEG")
    processor = AutoImageProcessor.from_pretrained(published.RESNET50)
    pixels = np.float32(processor(Image.open(jpeg)).pixel_values)
    oracle = onnxruntime.InferenceSession(str(published.resnet50_path()))
    (logits,) = oracle.run(None, {"pixel_values": pixels})[0]
    expected = [f"{n}:{labels[n]}" for n in np.argsort(-logits)[:5]]
    with serve("--model-repository", tmp_path) as daemon:
        for module, address in (
            (tritonclient.grpc, daemon.address),
            (tritonclient.http, daemon.http_address),
        ):
            with closing(module.InferenceServerClient(address)) as client:
                # The page's program is for gRPC. It is the same for HTTP.
                names = {"np": np, "tritonclient": SimpleNamespace(grpc=module), "client": client}
                (best,) = run_manual("serving/ensembles.md", jpeg=jpeg.getvalue(), **names)["best"]
            assert [each.decode().partition(":")[2] for each in best] == expected


@pytest.mark.anyio
async def test_the_example_ensemble_embeds_text_whatever_the_order_of_its_npumodels(tmp_path):
    feeds = published.minilm_inputs()
    (hidden,) = onnxruntime.InferenceSession(str(published.minilm_path())).run(None, feeds)
    sums = (hidden * feeds["attention_mask"][..., None]).sum(1)
    async with running_server(tmp_path) as rig:
        for each in yaml.safe_load_all((EXAMPLES / "npumodel-ensemble.yaml").read_text()):
            each["metadata"] |= {"uid": "u", "generation": 1}
            spec = NpuModel.read(each).model_spec(UNRESTRICTED)
            rig.reconciler.submit(spec.name, Goal(lambda spec=spec: spec))
        await until(lambda: "embed" in rig.registry or rig.reconciler.errors)
        assert not rig.reconciler.errors
        texts = np.array([[each.encode()] for each in published.SENTENCES], object)
        found = (await rig.infer("embed", {"text": texts}))["embedding"]
    np.testing.assert_allclose(found, sums / np.linalg.norm(sums, axis=1)[:, None], atol=1e-5)
