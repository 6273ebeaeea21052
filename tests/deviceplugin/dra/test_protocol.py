import subprocess
import sys
from pathlib import Path

import pytest

from deviceplugin.dra import protocol

FOLDER = Path(protocol.__file__).parent


@pytest.mark.parametrize("source", sorted(FOLDER.glob("*.proto")), ids=lambda path: path.name)
def test_the_shipped_descriptors_match_the_proto_files(source, tmp_path):
    options = ["-I", FOLDER, f"--descriptor_set_out={tmp_path / 'compiled'}"]
    subprocess.run([sys.executable, "-m", "grpc_tools.protoc", *options, source.name], check=True)
    shipped = source.with_suffix(".binpb").read_bytes()
    assert (tmp_path / "compiled").read_bytes() == shipped, "run `make protos`"
