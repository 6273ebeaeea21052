import os

import pytest

from npu.errors import ModelError
from serving.core.config import ModelConfig
from serving.errors import UnknownModelError
from serving.repository.folder import Repository
from serving.repository.spec import Source

LABELLED = 'output {{ name: "y" data_type: TYPE_FP32 dims: 3 label_filename: "{}" }}'
REMOTE = 'parameters { key: "source" value { string_value: "s3://models/m.onnx" } }'


def test_a_repository_must_be_a_folder(root, write):
    for path in (root / "absent", write("file")):
        with pytest.raises(ModelError, match=f"{path}: .*expected a folder"):
            Repository(path)


def test_stray_files_and_hidden_folders_are_ignored(repository, write):
    for path in ("b/1/model.onnx", "a/1/model.stcm", "README.md", ".git/1/x", "lost+found/x"):
        write(path)
    for path in ("a/2", "a/03/model.onnx", "a/00/model.onnx", "a/4.tmp/model.onnx"):
        write(path)
    assert repository.names() == ["a", "b"]
    assert list(repository.read("a").versions) == [1]


def test_with_no_configuration_all_is_inferred_and_the_newest_is_served(repository, write):
    write("m/9/model.onnx")
    newest = write("m/10/model.onnx")
    spec = repository.read("m")
    assert spec.config == ModelConfig()
    assert {number: each.location for number, each in spec.versions.items()} == {10: str(newest)}


@pytest.mark.parametrize(
    ("policy", "versions"),
    [
        ("all {}", [1, 2, 3]),
        ("latest { num_versions: 2 }", [2, 3]),
        ("latest { num_versions: 9 }", [1, 2, 3]),
        ("specific { versions: [3, 1] }", [1, 3]),
    ],
)
def test_the_policy_chooses_the_versions(repository, write, policy, versions):
    for version in (1, 2, 3):
        write(f"m/{version}/model.onnx")
    write("m/config.pbtxt", f"version_policy {{ {policy} }}")
    assert list(repository.read("m").versions) == versions


def test_version_0_is_served(repository, write):
    write("m/0/model.onnx")
    assert list(repository.read("m").versions) == [0]


def test_a_specific_version_that_is_missing_only_warns(repository, write):
    write("m/1/model.onnx")
    write("m/config.pbtxt", "version_policy { specific { versions: [1, 7] } }")
    spec = repository.read("m")
    assert list(spec.versions) == [1]
    (warning,) = spec.warnings
    assert warning.endswith("pbtxt:1: version_policy names version 7, which is missing")


def test_the_configuration_cannot_be_read_as_labels(repository, write):
    write("m/1/model.onnx")
    write("m/config.pbtxt", LABELLED.format("./config.pbtxt"))
    with pytest.raises(ModelError, match="is the configuration, which callers may not read"):
        repository.read("m")


def test_the_model_file_may_have_another_name(repository, write):
    path = write("m/1/net.onnx")
    with pytest.raises(ModelError, match=r'm/1 has no file "model.onnx" or "model.stcm"'):
        repository.read("m")
    write("m/config.pbtxt", 'default_model_filename: "net.onnx"')
    assert repository.read("m").versions[1].location == str(path)


@pytest.mark.parametrize("name", ["model.onnx", "net"])
def test_a_model_of_several_files_may_be_a_folder_as_in_triton(repository, write, name):
    write("m/1/model.onnx")
    write(f"m/2/{name}/weights")
    if name != "model.onnx":
        write("m/config.pbtxt", f'default_model_filename: "{name}"')
    with pytest.raises(ModelError, match=f'm/2 has no file "{name}/model.onnx"'):
        repository.read("m")
    path = write(f"m/2/{name}/model.onnx")
    before = repository.read("m")
    assert before.versions[2].location == str(path)
    write(f"m/2/{name}/weights", "new")
    assert repository.read("m") != before


def test_a_version_with_two_model_files_must_choose_one(repository, write):
    write("m/1/model.onnx")
    compiled = write("m/1/model.stcm")
    with pytest.raises(ModelError, match=r"m/1 has both .*default_model_filename"):
        repository.read("m")
    write("m/config.pbtxt", 'default_model_filename: "model.stcm"')
    assert repository.read("m").versions[1].location == str(compiled)


def test_a_newest_version_that_is_a_link_to_nothing_is_not_skipped(repository, root, write):
    write("m/1/model.onnx")
    (root / "m/2").symlink_to("absent")
    with pytest.raises(ModelError, match="m/2 has no file"):
        repository.read("m")


def test_a_model_with_no_version_says_what_is_expected(repository, write):
    write("m/model.onnx")
    with pytest.raises(ModelError, match=r"has no versions: expected .* 1/model.onnx"):
        repository.read("m")


def test_labels_are_the_lines_of_their_file(repository, write):
    write("m/1/model.onnx")
    write("m/config.pbtxt", LABELLED.format("labels.txt"))
    write("m/labels.txt", "\ufeffcat\r\n\r\nsea lion\r\n")
    assert repository.read("m").config.outputs[0].labels == ("cat", "", "sea lion")


def test_a_spec_changes_with_anything_in_the_version_folder_and_only_then(repository, write):
    model = write("m/1/model.onnx", "old")
    specs = [repository.read("m")]
    write("m/notes.txt")
    assert repository.read("m") == specs[0]
    write("m/1/weights/part")
    specs.append(repository.read("m"))
    lookalike = write("m/new", "new")
    os.utime(lookalike, ns=(0, model.stat().st_mtime_ns))
    lookalike.replace(model)
    specs.append(repository.read("m"))
    assert len({spec.versions[1].stamp for spec in specs}) == 3


def test_a_source_stands_in_for_version_folders(repository, write):
    pin = f'parameters {{ key: "sha256" value {{ string_value: "{"A" * 64}" }} }}'
    write("m/config.pbtxt", REMOTE + pin)
    assert repository.read("m").versions == {1: Source("s3://models/m.onnx", "a" * 64)}
    write("m/1/model.onnx")
    with pytest.raises(ModelError, match="or version folders, got both"):
        repository.read("m")


@pytest.mark.parametrize("name", ["", ".", "..", "../other", "m/1", "m\0", "m" * 999, "link", "n"])
def test_no_name_leads_outside_the_repository(repository, root, write, name):
    write("m/1/model.onnx")
    write("../other/1/model.onnx")
    (root / "link").symlink_to("../other")
    assert repository.names() == ["m"]
    with pytest.raises(UnknownModelError):
        repository.read(name)


@pytest.mark.parametrize("field", [LABELLED, 'default_model_filename: "{}"'])
@pytest.mark.parametrize("name", ["../../secret", "{root}/secret", "link"])
def test_no_file_name_leads_outside_its_folder(repository, root, write, field, name):
    secret = write("secret")
    write("m/1/model.onnx")
    for link in ("m/link", "m/1/link"):
        (root / link).symlink_to(secret)
    write("m/config.pbtxt", field.format(name.format(root=root)))
    with pytest.raises(ModelError, match="leads outside its folder"):
        repository.read("m")


@pytest.mark.parametrize(("link", "target"), [("2", "1"), ("config.pbtxt", "1/model.onnx")])
def test_no_version_or_configuration_is_outside_its_folder(repository, root, write, link, target):
    write("m/1/model.onnx")
    write("other/1/model.onnx")
    (root / "m" / link).symlink_to(root / "other" / target)
    with pytest.raises(ModelError, match="leads outside its folder"):
        repository.read("m")


@pytest.mark.parametrize(
    ("mount", "file"), [(".", "m/1/model.onnx"), ("m", "1/model.onnx"), ("m/1", "model.onnx")]
)
def test_a_configmap_may_be_mounted_at_any_level_and_updated(repository, root, write, mount, file):
    def publish(revision):
        write(f"{mount}/{revision}/{file}")
        (root / mount / "..data").unlink(missing_ok=True)
        (root / mount / "..data").symlink_to(revision)

    publish("..first")
    top = file.partition("/")[0]
    (root / mount / top).symlink_to(f"..data/{top}")
    before = repository.read("m")
    publish("..second")
    assert repository.names() == ["m"]
    assert repository.read("m") != before
