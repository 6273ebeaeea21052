"""What happens to the path that a user names as an output."""

import os
import stat

import pytest

from npu.errors import InputError, StorageError
from npu.files import check_destination, output_file


def write(path, data=b"new"):
    with output_file(path) as file:
        file.write(data)


def test_a_private_file_stays_private(tmp_path):
    (path := tmp_path / "out").touch(0o600)
    write(path)
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode)) == (b"new", 0o600)


def test_a_link_stays_and_its_file_is_written(tmp_path):
    (link := tmp_path / "latest").symlink_to("first")
    for data in (b"made", b"replaced"):
        write(link, data)
        assert (link.is_symlink(), (tmp_path / "first").read_bytes()) == (True, data)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(path)
        assert (path.is_fifo(), reader.read()) == (True, b"new")


def test_a_loop_of_links_is_an_error(tmp_path):
    (link := tmp_path / "loop").symlink_to("loop")
    with pytest.raises(StorageError, match=r"cannot write .*loop"):
        write(link)


def test_an_input_is_recognised_under_another_name(tmp_path):
    (source := tmp_path / "input").touch()
    (link := tmp_path / "link").symlink_to(source)
    check_destination(tmp_path / "output", [source, None])
    with pytest.raises(InputError, match="it is also an input"):
        check_destination(link, [tmp_path / "missing", source])
