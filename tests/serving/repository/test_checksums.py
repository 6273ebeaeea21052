import hashlib

import pytest

from npu.errors import ModelError
from serving.errors import IncompleteModelError

MD5 = hashlib.md5(b"weights", usedforsecurity=False).hexdigest()


@pytest.fixture
def read(repository, write):
    write("m/1/model.onnx", "weights")

    def read_spec(key="MD5:1/model.onnx", digest=MD5, agent="checksum"):
        parameters = f'parameters {{ key: "{key}" value: "{digest}" }}'
        agents = f'agents [{{ name: "{agent}" {parameters} }}]'
        write("m/config.pbtxt", f"\nmodel_repository_agents {{ {agents} }}")
        return repository.read("m")

    return read_spec


@pytest.mark.parametrize(
    ("key", "digest"), [("MD5:1/model.onnx", MD5), ("md5:./1/model.onnx", MD5.upper())]
)
def test_a_model_whose_files_match_is_served(read, key, digest):
    spec = read(key, digest)
    assert (list(spec.versions), spec.warnings) == ([1], ())


def test_a_file_is_hashed_again_only_when_it_changes(read, repository, write, monkeypatch):
    hashed, file_digest = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *x: hashed.append(x) or file_digest(*x))
    assert read() == repository.read("m")
    assert len(hashed) == 1
    write("m/1/model.onnx", "other weights")
    with pytest.raises(ModelError, match=f'pbtxt:2: .*"1/model.onnx" to have the MD5 "{MD5}", got'):
        repository.read("m")


def test_any_file_of_the_model_may_have_one_and_must_settle(read, repository, write):
    with pytest.raises(IncompleteModelError, match=r'pbtxt:2: checksum: .* no file "vocabulary"'):
        read("MD5:vocabulary")
    before = repository.snapshot("m")
    path = write("m/vocabulary", "weights")
    assert path in dict(before.entries)
    assert list(repository.read("m").versions) == [1]


@pytest.mark.parametrize("name", ["../secret", "{root}/secret", "link"])
def test_no_checksum_is_taken_outside_the_models_folder(read, root, write, name):
    (root / "m/link").symlink_to(write("secret", "weights"))
    with pytest.raises(ModelError, match="leads outside its folder"):
        read(f"MD5:{name.format(root=root)}")


@pytest.mark.parametrize("key", ["1/model.onnx", "CRC:1/model.onnx", "MD5:"])
def test_a_malformed_key_is_explained(read, key):
    with pytest.raises(ModelError, match=r'pbtxt:2: checksum: expected a key such as "MD5:1/'):
        read(key)


def test_other_agents_are_refused(read):
    with pytest.raises(ModelError, match='pbtxt:2: the repository agent "decrypt" is not supp'):
        read(agent="decrypt")
