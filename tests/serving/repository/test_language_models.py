"""A language model's bundle in a repository, on the command line and in the compile cache."""

import shutil
from pathlib import Path

import pytest

from npu.compiler.options import CompileOptions
from npu.errors import ModelError
from npu.runtime.loading.checksum import HashedModel
from npu.runtime.loading.models import open_model
from npu.runtime.loading.selection import select_model
from npu.sources.bundle import LocalFolder
from npu.sources.policy import Prefix, SourcePolicy
from npu.sources.transfers import SourceDownError
from serving.errors import IncompleteModelError
from serving.models.compile_cache import compiled_file
from serving.repository.arguments import spec_of_argument
from serving.repository.folder import Repository
from serving.repository.local_models import snapshot_of_model
from serving.repository.spec import Source
from tests.support.checkpoints import write_checkpoint
from tests.support.file_servers import files_of, hub_server
from tests.support.serving import models
from tests.support.serving.rig import put_model

SHARD = "model-00002-of-00002.safetensors"


def checkpoint(folder, seed=0):
    return write_checkpoint(folder, shards=2, num_hidden_layers=1, seed=seed)


@pytest.fixture
def folder(tmp_path):
    return checkpoint(tmp_path / "tiny")


@pytest.fixture
def get(tmp_path):
    def entry(location, sha256=None, weights=None, **options):
        source, chosen = Source(str(location), sha256), CompileOptions(weights=weights)
        return compiled_file(source, chosen, tmp_path / "cache", **options).path

    return entry


def sha256_of(folder):
    hashed = HashedModel.read(select_model(LocalFolder(folder)))
    hashed.close()
    return hashed.sha256()


def test_the_cache_is_keyed_by_every_file_and_by_the_options(folder, get, tmp_path):
    entries = [get(folder)]
    (folder / "README.md").write_text("Not part of the model.")
    assert get(shutil.copytree(folder, tmp_path / "copy")) == entries[0]
    shutil.copy(checkpoint(tmp_path / "other", seed=1) / SHARD, folder)
    entries.append(get(folder))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    entries += [get(folder), get(folder, weights="int8")]
    assert len(set(entries)) == len(entries)
    assert open_model(entries[-1]).files["chat_template.jinja"] == b"{{ messages }}"


def test_a_checksum_pins_the_settings_too(folder, get):
    sha256 = sha256_of(folder)
    assert open_model(get(folder, sha256)).decoder
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(ModelError, match=f"expected the sha256 {sha256}, .* its 7 files together"):
        get(folder, sha256)


def test_a_hub_that_fails_for_any_file_gives_the_last_copy(folder, get, tmp_path, monkeypatch):
    with hub_server(tmp_path, monkeypatch) as hub:
        hub.publish(files := files_of(folder, "acme/tiny"))
        last = get("hf://acme/tiny")
        for name in ("config.json", "chat_template.jinja", SHARD):
            hub.publish(files | {f"acme/tiny/{name}": lambda reply: reply.answer(503)})
            assert get("hf://acme/tiny", may_fall_back=True) == last
            with pytest.raises(SourceDownError):
                get("hf://acme/tiny")
        assert get("hf://acme/tiny", sha256_of(folder)) == last


def test_a_folder_must_be_allowed(folder, tmp_path):
    source = Source(str(folder), policy=SourcePolicy([Prefix.parse(str(tmp_path / "other"))]))
    with pytest.raises(ModelError, match="not an allowed source"):
        compiled_file(source, CompileOptions(), tmp_path / "cache")


def test_a_half_copied_folder_is_incomplete_and_its_files_must_settle(folder, get):
    shard = (folder / SHARD).read_bytes()
    (folder / SHARD).unlink()
    with pytest.raises(IncompleteModelError, match=SHARD):
        get(folder)
    snapshots = [snapshot_of_model(str(folder))]
    for name, content in [(SHARD, shard[:9]), (SHARD, shard), ("chat_template.jinja", b"")]:
        (folder / name).write_bytes(content)
        snapshots.append(snapshot_of_model(str(folder)))
    assert len(set(snapshots)) == len(snapshots)
    (folder / "serve.log").write_text("It grows for as long as the daemon runs.")
    assert snapshot_of_model(str(folder)) == snapshots[-1]


def test_an_argument_may_be_the_working_directory(folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert spec_of_argument(f".#sha256={'0' * 64}").name == "tiny"


@pytest.mark.parametrize("place", ["1", "1/model"])
def test_a_version_folder_may_hold_a_bundle(tmp_path, get, place):
    folder = checkpoint(tmp_path / "models/chat" / place)
    repository = Repository(tmp_path / "models")
    source = repository.read("chat").versions[1]
    assert open_model(get(source.location)).decoder
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    assert repository.read("chat").versions[1] != source


def test_a_versions_model_file_wins_over_what_lies_beside_it(tmp_path):
    put_model(tmp_path, "m", models.times(2))
    checkpoint(tmp_path / "m/1")
    assert Path(Repository(tmp_path).read("m").versions[1].location).name == "model.onnx"
