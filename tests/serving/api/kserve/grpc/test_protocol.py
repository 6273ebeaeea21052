"""Our descriptors against their source, tritonclient's in the same process, and the manual."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from tritonclient.grpc import service_pb2

from serving.api.http.errors import STATUS_CODES as HTTP_CODES
from serving.api.kserve.grpc import protocol
from serving.api.kserve.grpc.service import STATUS_CODES as GRPC_CODES
from serving.errors import Outcome
from tests.support.paths import REPOSITORY

FOLDER = Path(protocol.__file__).parent
CONFIG_PROTO = REPOSITORY / "serving/repository/model_config.proto"
MANUAL = REPOSITORY / "docs" / "serving/protocol.md"
OWN_CALLS = ()  # Those that Triton lacks.
TRITONS_CALLS = [x for x in protocol.SERVICE.methods if x.name not in OWN_CALLS]


def declaration(field):
    """All that the wire and a client's code can see of a field."""
    inner = field.message_type or field.enum_type
    oneof = field.containing_oneof.name if field.containing_oneof else ""
    choice = "" if oneof.startswith("_") else oneof  # `optional` makes one, which nobody sees.
    return field.number, field.type, field.is_repeated, choice, inner and inner.name


def assert_part_of(ours, theirs):
    assert ours.full_name == theirs.full_name
    for field in ours.fields:
        their_field = theirs.fields_by_name[field.name]
        assert declaration(field) == declaration(their_field), field.full_name
        if field.message_type:
            assert_part_of(field.message_type, their_field.message_type)
        for value in field.enum_type.values if field.enum_type else ():
            assert value.number == their_field.enum_type.values_by_name[value.name].number


@pytest.mark.parametrize("source", [FOLDER / "inference.proto", CONFIG_PROTO], ids=lambda x: x.name)
def test_the_shipped_descriptors_are_those_of_the_proto_file(tmp_path, source):
    fresh = tmp_path / "fresh.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", FOLDER, "-I", CONFIG_PROTO.parent]
    protoc += ["--include_imports", f"--descriptor_set_out={fresh}"]
    subprocess.run([*protoc, source.name], check=True)
    shipped = FileDescriptorSet.FromString(source.with_suffix(".binpb").read_bytes())
    assert shipped == FileDescriptorSet.FromString(fresh.read_bytes()), "run `make protos`"


@pytest.mark.parametrize("ours", TRITONS_CALLS, ids=lambda method: method.name)
def test_every_field_of_a_call_is_as_tritonclient_has_it(ours):
    theirs = service_pb2.DESCRIPTOR.pool.FindMethodByName(ours.full_name)
    assert ours.client_streaming == theirs.client_streaming
    assert ours.server_streaming == theirs.server_streaming
    assert_part_of(ours.input_type, theirs.input_type)
    assert_part_of(ours.output_type, theirs.output_type)
    assert len(ours.input_type.fields) == len(theirs.input_type.fields), "a field would be ignored"


def test_the_manual_gives_the_status_of_every_outcome_on_both_transports():
    rows = re.findall(r"^\| `(\w+)` \| ([A-Z_]+) \| (\d+) \|", MANUAL.read_text(), re.MULTILINE)
    assert sorted(rows) == sorted(
        (outcome, GRPC_CODES[outcome].name, str(HTTP_CODES[outcome])) for outcome in Outcome
    )


def test_the_manual_lists_every_call():
    assert [name for name in protocol.METHODS if f"`{name}`" not in MANUAL.read_text()] == []
