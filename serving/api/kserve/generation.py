"""Generation as Triton's vLLM backend has it, for HTTP's `generate` and gRPC's stream alike."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from npu.errors import InputError
from npu.generation.requests import Delta, GenerationRequest
from serving.api.text.choices import generate_all
from serving.api.text.fields import invalid, parse_object, read_fields
from serving.api.text.prompts import naming_fields, tokenising
from serving.api.text.sampling import SamplingFields
from serving.dataplane.call import Call
from serving.engines.generation.generator import Generator

TEXT_INPUT, TEXT_OUTPUT = "text_input", "text_output"
# Each but the text is given only if the input `return_NAME` is true.
OUTPUT_DATATYPES = {
    TEXT_OUTPUT: "BYTES",
    "finish_reason": "BYTES",
    "cumulative_logprob": "FP32",
    "num_input_tokens": "UINT32",
    "num_output_tokens": "UINT32",
}

Outputs = dict[str, str | float]


class Inputs(SamplingFields, kw_only=True):
    """The backend's inputs, and its sampling parameters beside them."""

    neutral: ClassVar[Mapping[str, Sequence[object]]] = {
        **SamplingFields.neutral,
        "n": [1, "1"],
        "return_logprobs": [False],
        "sequence_end": [False],
        "sequence_id": [0, ""],
        "sequence_start": [False],
        "timeout": [0],
    }

    text_input: str
    stream: bool = False
    exclude_input_in_output: bool | None = None
    return_finish_reason: bool = False
    return_cumulative_logprob: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False

    @property
    def output_names(self) -> list[str]:
        return [name for name in OUTPUT_DATATYPES if getattr(self, f"return_{name}", True)]


def read_inputs(given: dict[str, Any]) -> Inputs:
    """Numbers may come as text, as they do from the backend's own example."""
    if isinstance(sampling := given.pop("sampling_parameters", None), str):
        try:
            sampling = parse_object(sampling.encode() or b"{}")
        except InputError as error:
            raise invalid("sampling_parameters", str(error)) from None
    inputs = read_fields(Inputs, merged(given, "sampling_parameters", sampling), strict=False)
    if inputs.stream and inputs.exclude_input_in_output is False:
        raise invalid("exclude_input_in_output", "a stream never has the input; leave it out")
    return inputs


def merged(given: Mapping[str, Any], name: str, more: object) -> dict[str, Any]:
    """With the fields of the object `name`, which must not contradict the others."""
    if not isinstance(more, dict | None):
        raise invalid(name, "expected an object")
    added = {key: value for key, value in (more or {}).items() if value is not None}
    for key in added.keys() & given.keys():
        if given[key] not in (None, added[key]):
            raise invalid(key, f"it has another value in {name}; send only one")
    return {**given, **added}


async def generate(
    generator: Generator,
    call: Call,
    inputs: Inputs,
    send: Callable[[Outputs, bool], Awaitable[None]],
) -> None:
    """`send` is given each response, and whether it is the last. Unless streamed, there is one."""
    sampling = replace(inputs.sampling(), logprobs=0 if inputs.return_cumulative_logprob else None)

    def read() -> GenerationRequest:
        tokens = generator.tokeniser.encode(inputs.text_input, generator.context_length)
        return GenerationRequest(tokens, sampling, call.cache_scope(inputs.cache_salt))

    with naming_fields(TEXT_INPUT):
        request = await tokenising(generator, read)
        generator.check(request)
    echoes = not (inputs.stream or inputs.exclude_input_in_output)
    unsent, names = _Unsent(bytearray(inputs.text_input.encode() * echoes)), inputs.output_names

    async def take(_: int, delta: Delta) -> None:
        unsent.text += delta.text.encode()
        unsent.tokens += len(delta.tokens)
        unsent.cumulative_logprob += sum(each.logprob for each in delta.logprobs)
        if not (delta.finish_reason or (inputs.stream and delta.text)):
            call.hold_answer(len(unsent.text))
            return
        outputs: Outputs = {
            TEXT_OUTPUT: unsent.text.decode(),
            "finish_reason": str(delta.finish_reason),  # The backend too says "None" until the end.
            "cumulative_logprob": unsent.cumulative_logprob,
            "num_input_tokens": len(request.prompt),
            "num_output_tokens": unsent.tokens,
        }
        unsent.text, unsent.tokens = bytearray(), 0
        await send({name: outputs[name] for name in names}, delta.finish_reason is not None)

    await generate_all(generator, [request], take)


@dataclass
class _Unsent:
    text: bytearray
    tokens: int = 0
    cumulative_logprob: float = 0.0
