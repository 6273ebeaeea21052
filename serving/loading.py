"""From sources to models that are on the card and warm, each under its name."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from npu.errors import DeviceMemoryError, ModelError, quoted
from npu.runtime.model import LoadedModel
from npu.runtime.sources import model_name
from serving.digits import MODEL_PATH

_EMBEDDED_SOURCE = "builtin://digits"


@contextmanager
def load_models(
    sources: Sequence[str], *, precision: str | None = None, threads: int | None = None
) -> Iterator[dict[str, LoadedModel]]:
    """Load all of the models or none, and unload them when the block ends."""
    with ExitStack() as unload:
        models = {}
        for name, source in _by_name(sources).items():
            with _blaming(source):
                model = LoadedModel.load(source, precision=precision, threads=threads)
                models[name] = unload.enter_context(closing(model))
                model.warm()
        yield models


def _unwrapped(source: str) -> str:
    if source.startswith("builtin://") and source != _EMBEDDED_SOURCE:
        raise ModelError(f"{source}: the only built-in model is {_EMBEDDED_SOURCE}")
    return str(MODEL_PATH) if source == _EMBEDDED_SOURCE else source


def _by_name(sources: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for source in map(_unwrapped, sources):
        name = model_name(source)
        if name in named:
            raise ModelError(
                f"{named[name]} and {source} would both be served as {quoted(name)}; rename one"
            )
        named[name] = source
    return named


@contextmanager
def _blaming(source: str) -> Iterator[None]:
    """Make an error say which of the models it is about."""
    try:
        yield
    except (ModelError, DeviceMemoryError) as error:
        if source in str(error):
            raise
        raise type(error)(f"{source}: {error}") from error
