"""Errors show no signed address to anyone, and no path of the server to a client."""

import shutil
from pathlib import Path

import pytest

from npu.errors import ModelError, NpuError
from npu.sources.resolve import fetched
from serving.models.model_control import ControlMode
from serving.repository.folder import Repository
from serving.telemetry.redaction import for_clients
from tests.support.serving import models
from tests.support.serving.rig import put_model, running_server

URL = "https://127.0.0.1/m.onnx?id=SECRET&signature=SECRET"
SOURCE = 'parameters { key: "source" value { string_value: %s } }'


@pytest.mark.parametrize(
    "text",
    [
        SOURCE % URL,
        SOURCE % f'"{URL}',
        SOURCE % f'"{URL}" stray',
        SOURCE % f'"{URL}\\x"',
        SOURCE % '"https://127.0.0.1/m.onnx?signature="SECRET"',
        SOURCE % '"https://127.0.0.1/m.onnx?signature="\nSECRET"',
        SOURCE % '"https://user:SECRET@127.0.0.1/m.onnx',
        f'parameters {{ key: "source" value: "{URL}" }}',
        f'max_batch_size: "{URL}"',
        f'name: "{URL}"',
        f'parameters {{ key: "precision" value {{ string_value: "{URL}" }} }}',
        'backend: "https://127.0.0.1/m.onnx?SECRET"',
    ],
)
def test_an_error_in_a_configuration_shows_no_signed_address(tmp_path, text):
    put_model(tmp_path, "m", models.times(2), config=text)
    with pytest.raises(ModelError, match=r"m/config\.pbtxt:\d: ") as caught:
        Repository(tmp_path).read("m")
    assert "SECRET" not in str(caught.value)


def test_an_error_in_json_shows_no_signed_address(tmp_path):
    put_model(tmp_path, "m", models.times(2))
    with pytest.raises(ModelError, match="max_batch_size") as caught:
        Repository(tmp_path).read("m", f'{{"max_batch_size": "{URL}"}}')
    assert "SECRET" not in str(caught.value)


def test_other_lines_of_a_file_with_an_address_keep_their_explanation(tmp_path):
    config = SOURCE % f'"{URL}"' + "\n# See https://127.0.0.1/manual\nmax_batch: 4"
    put_model(tmp_path, "m", models.times(2), config=config)
    with pytest.raises(ModelError, match='pbtxt:3: unknown field "max_batch"'):
        Repository(tmp_path).read("m")


@pytest.mark.parametrize("source", [f" {URL}", URL.upper(), URL.replace("https", "htps")])
def test_a_mistyped_address_is_shown_without_its_query(source):
    with pytest.raises(ModelError, match="unknown kind of source") as caught, fetched(source):
        pass
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/my models/m/1 has no file", "m/1 has no file"),
        ("cannot read the repository /my models: gone", "cannot read the repository <path>: gone"),
        ("cannot write /home/a b/c.stcm: full", "cannot write <path>: full"),
        ("OSError(5, '/srv/x')", "OSError(5, '<path>')"),
        ('node "/encoder/Add" and " /b"', 'node "/encoder/Add" and " /b"'),
        ("hf://a/b@v1/m.onnx: not found", "hf://a/b@v1/m.onnx: not found"),
    ],
)
def test_clients_see_names_and_addresses_but_no_path(text, shown):
    assert for_clients(text, Path("/my models")) == shown


@pytest.mark.anyio
@pytest.mark.parametrize("mode", [ControlMode.EXPLICIT, ControlMode.ON_DEMAND])
@pytest.mark.parametrize("broken", ["m/1/model.onnx", "m/config.pbtxt", ".cache"])
async def test_only_the_log_has_the_paths_of_a_failed_load(tmp_path, caplog, mode, broken):
    put_model(tmp_path, "m", models.times(2))
    (tmp_path / broken).write_text("broken")
    async with running_server(tmp_path, mode) as rig:
        with pytest.raises(NpuError, match=broken) as caught:
            await (rig.control.load("m") if mode is ControlMode.EXPLICIT else rig.infer("m", {}))
        (entry,) = await rig.local.index(ready_only=False)
    assert broken in entry.reason
    assert tmp_path.name not in str(caught.value) + entry.reason
    assert str(tmp_path / broken) in caplog.text


@pytest.mark.anyio
async def test_a_lost_repository_is_not_named_to_clients(tmp_path):
    put_model(tmp_path / "private", "m", models.times(2))
    async with running_server(tmp_path / "private", ControlMode.EXPLICIT) as rig:
        shutil.rmtree(tmp_path / "private")
        with pytest.raises(ModelError, match=r"^cannot read the model repository <path>: No such"):
            await rig.control.unload("m")
