"""The backend `image`: from image files to a model's `pixel_values`."""

import json

from npu.errors import InputError, ModelError, quoted
from npu.hardware.access.holder import HeldCluster
from npu.runtime.loading.task_files import PREPROCESSOR
from npu.tasks.images.settings import SETTING_NAMES
from serving.backends.backend import FLOATS, Backend, BackendKind, BackendSource, encoded_files
from serving.core.interface import compatible
from serving.core.tensors import Tensors
from serving.tasks.images import ImageTask, read_image_settings


class _Image(ImageTask, Backend):
    """Its parameters override the settings of those names in its preprocessor_config.json."""

    name = "image"

    def __init__(self, source: BackendSource) -> None:
        self._input = source.encoded_input().name
        overrides = {name: _setting(text) for name, text in source.parameters.items()}
        settings = read_image_settings(source.files, overrides)
        output, *others = source.interface.outputs.values()
        shape, self._output = output.model_shape, output.name
        fits = len(shape) <= 4 and compatible(shape[-3:], (3, *settings.crop))
        if others or not fits or output.datatype not in FLOATS:
            raise ModelError(
                f"output {quoted((others or [output])[0].name)}: expected just one output, of "
                f"TYPE_FP32 or TYPE_FP16, with dims {[3, *settings.crop]}"
            )
        self._takes_one = len(shape) == 3
        super().__init__(source, settings, FLOATS[output.datatype])

    async def run(self, inputs: Tensors) -> tuple[Tensors, HeldCluster | None]:
        files = encoded_files(inputs[self._input])
        try:
            if self._takes_one and len(files) > 1:
                raise InputError(f"expected one image, got {len(files)}")
            with self._host.memory.reserve(self._size_bytes(len(files)), "the output"):
                values, npc_cluster = await self._pixel_values(files)
        except InputError as error:
            raise InputError(f"input {quoted(self._input)}: {error}") from None
        self._host.count_inputs(len(files))
        return {self._output: values[0] if self._takes_one else values}, npc_cluster


def _setting(text: str) -> object:
    """JSON, in which a list needs no brackets, and a name no quotes."""
    try:
        values = json.loads(f"[{text}]")
    except (ValueError, RecursionError):
        return text
    return values[0] if len(values) == 1 else values


IMAGE_BACKEND = BackendKind(_Image.name, _Image, SETTING_NAMES, (PREPROCESSOR, "config.json"))
