import subprocess
import sys

import pytest

from tests.support.paths import REPOSITORY

SOURCES = sorted((REPOSITORY / "deviceplugin").rglob("*.proto"))


@pytest.mark.parametrize("source", SOURCES, ids=lambda path: path.name)
def test_the_shipped_descriptors_match_the_proto_files(source, tmp_path):
    options = ["-I", source.parent, f"--descriptor_set_out={tmp_path / 'compiled'}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, source.name], check=True)
    shipped = source.with_suffix(".binpb").read_bytes()
    assert (tmp_path / "compiled").read_bytes() == shipped, "run `make protos`"
