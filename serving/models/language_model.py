"""What a language model needs of a load that other models do not: a KV cache, and text tensors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from npu.compiler.compiled import CompiledModel
from npu.errors import ModelError
from npu.generation.core import GenerationCore
from npu.hardware.access.holder import HeldCluster
from npu.memory_budget import MemoryBudget
from npu.runtime.load import RunnableModel
from npu.runtime.programs.signature import TensorInfo
from serving.core.config import Batching, ModelConfig
from serving.core.interface import ModelInterface

_TEXT, _FLAG, _COUNT = np.dtype(object), np.dtype(bool), np.dtype(np.uint32)
# As in Triton's vLLM backend. Callers never see the tensors of the model's steps.
_OUTPUTS = (
    TensorInfo("text_output", _TEXT, [None]),
    TensorInfo("finish_reason", _TEXT, [None]),
    TensorInfo("cumulative_logprob", np.dtype(np.float32), [None]),
    TensorInfo("num_input_tokens", _COUNT, [1]),
    TensorInfo("num_output_tokens", _COUNT, [None]),
)
_INPUTS = (
    TensorInfo("text_input", _TEXT, [1]),
    TensorInfo("stream", _FLAG, [1]),
    TensorInfo("sampling_parameters", _TEXT, [1]),
    TensorInfo("exclude_input_in_output", _FLAG, [1]),
    *(TensorInfo(f"return_{each.name}", _FLAG, [1]) for each in _OUTPUTS[1:]),
)


def check_settings(config: ModelConfig, is_language_model: bool) -> None:
    """Refuse what would have no effect on this kind of model."""
    options = config.options
    if is_language_model:
        problem = "does not apply to a language model"
        settings = {
            "a maximum batch size": config.max_batch_size,
            "dynamic batching's size or delay": config.batching not in (None, Batching()),
            "a priority level": config.queue.priority_levels,
            "sequence batching": config.sequences,
            "a warm-up shape": config.warmup_shapes,
            "a split across NPC clusters": (options.clusters or 1) > 1,
            "strict FP16": options.strict_fp16,
            "a task": options.task not in (None, "none"),
            "pooling": options.pooling,
            "normalisation": options.normalise is not None,
            "a maximum length": options.max_length,
            "a reshape": any(each.reshape is not None for each in config.inputs + config.outputs),
        }
    else:
        problem = "applies only to a language model"
        settings = {
            "the size of a KV cache": options.kv_cache_tokens,
            'the backend "vllm"': config.is_decoupled,
        }
    for what, value in settings.items():
        if value:
            raise ModelError(f"{what} {problem}; leave it out")


def text_interface(config: ModelConfig) -> ModelInterface:
    """Raises ModelError if the configuration lists other tensors."""
    blanks = {x.name: np.zeros(1, x.dtype) for x in _INPUTS if x is not _INPUTS[0]}
    return ModelInterface(_INPUTS, _OUTPUTS, replace(config, max_batch_size=0), False, blanks)


def ready_core(
    compiled: CompiledModel,
    model: RunnableModel,
    npc_clusters: Sequence[HeldCluster],
    memory: MemoryBudget,
    cache_tokens: int | None,
) -> GenerationCore:
    """Its KV caches are in DDR, and all its programs are compiled."""
    core = GenerationCore(compiled, model, npc_clusters, memory, cache_tokens=cache_tokens)
    try:
        core.warm()
    except BaseException:
        core.close()
        raise
    return core
