"""Our descriptors against their source, and against tritonclient's in the same process."""

import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import service_pb2

from serving.grpc_api import protocol

FOLDER = Path(protocol.__file__).parent


def layout(message):
    """All that the wire and a client's code can see of a message, and of those inside it."""
    return message.full_name, {
        field.number: (
            field.name,
            field.type,
            field.is_repeated,
            field.containing_oneof and field.containing_oneof.name,
            field.message_type and layout(field.message_type),
        )
        for field in message.fields
    }


def test_the_shipped_descriptors_are_those_of_the_proto_file(tmp_path):
    fresh = tmp_path / "inference.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", FOLDER]
    subprocess.run([*protoc, f"--descriptor_set_out={fresh}", "inference.proto"], check=True)
    shipped = FileDescriptorSet.FromString((FOLDER / fresh.name).read_bytes())
    assert shipped == FileDescriptorSet.FromString(fresh.read_bytes()), "run `make protos`"


@pytest.mark.parametrize("ours", [*protocol.SERVICE.methods], ids=lambda method: method.name)
def test_every_field_of_a_call_is_as_tritonclient_has_it(ours):
    theirs = service_pb2.DESCRIPTOR.pool.FindMethodByName(ours.full_name)
    assert layout(ours.input_type) == layout(theirs.input_type)
    assert layout(ours.output_type) == layout(theirs.output_type)
