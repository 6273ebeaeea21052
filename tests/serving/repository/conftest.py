import pytest

from serving.repository.folder import Repository


@pytest.fixture
def root(tmp_path):
    (tmp_path / "models").mkdir()
    return tmp_path / "models"


@pytest.fixture
def repository(root):
    return Repository(root)


@pytest.fixture
def write(root):
    """`write(path, text)` puts a file in the repository."""

    def write_file(path, text=""):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(text.encode())
        return root / path

    return write_file
