"""What an ONNX file says of itself that no program needs: its metadata and its outputs' axes."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from npu.compiler.ir.named_axes import Axes
from npu.isa.storage import stcm

if TYPE_CHECKING:
    import onnx

_NO_VERSION = 2**63 - 1  # What ONNX Runtime reports for a file that has none.


@dataclass(frozen=True)
class ModelMetadata:
    """Has the attributes of ONNX Runtime's class of this name."""

    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = _NO_VERSION
    custom_metadata_map: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Description:
    metadata: ModelMetadata = field(default_factory=ModelMetadata)
    output_axes: dict[str, Axes] = field(default_factory=dict)  # Of those that declare a rank.

    @classmethod
    def of(cls, model: "onnx.ModelProto") -> "Description":
        graph = model.graph
        texts = model.producer_name, graph.name, graph.doc_string, model.domain, model.doc_string
        producer, name, graph_doc, domain, doc = map(_text, texts)
        version = model.model_version if model.HasField("model_version") else _NO_VERSION
        custom = {_text(each.key): _text(each.value) for each in model.metadata_props}
        ranked = (x for x in graph.output if x.type.tensor_type.HasField("shape"))
        return cls(
            ModelMetadata(producer, name, graph_doc, domain, doc, version, custom),
            {_text(each.name): axes_of(each) for each in ranked},
        )

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def decode(cls, data: bytes) -> "Description":
        try:
            return msgspec.json.decode(data, type=cls)
        except stcm.SIGNS_OF_DAMAGE:
            raise stcm.damaged("its description is malformed") from None


def axes_of(info: "onnx.ValueInfoProto") -> Axes:
    """Each axis as the file has it: a length, a name, or None. There are none without a rank."""
    return tuple(
        x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else _text(x.dim_param) or None
        for x in info.type.tensor_type.shape.dim
    )


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="replace")
