"""Where a model comes from: a file, or `hf://owner/repo[/path/file.onnx]` on Hugging Face."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, Message

from npu.errors import ModelError, quoted

_HUB_SCHEME = "hf://"
_USUAL_HUB_FILES = ("onnx/model.onnx", "model.onnx")


def resolve(source: str | os.PathLike[str]) -> Path:
    """The local file that holds the model, downloaded first if need be."""
    text = os.fspath(source)
    if text.startswith(_HUB_SCHEME):
        return _fetch_from_hub(text)
    if "://" in text:
        raise ModelError(f"{text}: unknown kind of source; give a file or hf://owner/repo")
    try:
        Path(text).open("rb").close()
    except OSError as error:
        raise ModelError(f"cannot read {text}: {error.strerror}") from error
    return Path(text)


def model_name(source: str | os.PathLike[str]) -> str:
    """What the model is called: the stem of its file, or the name of its repository."""
    text = os.fspath(source)
    if text.startswith(_HUB_SCHEME):
        repository, _ = _split_hub_source(text)
        return repository.partition("/")[2]
    return Path(text).stem


def _split_hub_source(source: str) -> tuple[str, str]:
    """The repository, and the file in it, which is empty if the source names none."""
    parts = source.removeprefix(_HUB_SCHEME).rstrip("/").split("/")
    if len(parts) < 2 or not _stays_inside(parts):
        raise ModelError(f"{source}: expected hf://owner/repo or hf://owner/repo/path/file.onnx")
    return "/".join(parts[:2]), "/".join(parts[2:])


def _stays_inside(parts: list[str]) -> bool:
    return {"", ".."}.isdisjoint(parts)


def _fetch_from_hub(source: str) -> Path:
    repository, named_file = _split_hub_source(source)
    candidates = (named_file,) if named_file else _USUAL_HUB_FILES
    failures = []
    for file in candidates:
        try:
            path = _download(repository, file)
        except ModelError as failure:
            failures.append(failure)
        else:
            return _with_external_data(repository, file, path)
    advice = "" if named_file else f"; name another file as hf://{repository}/path/file.onnx"
    raise ModelError("; ".join(map(str, failures)) + advice)


def _with_external_data(repository: str, file: str, cached: Path) -> Path:
    """The model's file in a folder that also holds the weights that it keeps in other files."""
    from huggingface_hub import cached_assets_path

    try:
        locations = _external_locations(onnx.ModelProto.FromString(cached.read_bytes()))
    except DecodeError:
        return cached  # Not ONNX. Whoever loads it knows best what it is, or what is wrong.
    if not locations:
        return cached
    # The Hub's cache is made of links, which onnx refuses to follow to external data.
    folder = cached_assets_path("stream-npu", *repository.split("/"))
    for location in sorted(locations):
        if not _stays_inside(location.split("/")):
            raise ModelError(
                f"hf://{repository}/{file}: external data {quoted(location)} is outside its folder"
            )
        _download(repository, (Path(file).parent / location).as_posix(), folder)
    return _download(repository, file, folder)


def _external_locations(message: Message) -> set[str]:
    """The files that tensors name, at any depth: initializers, attributes, subgraphs, functions."""
    if isinstance(message, onnx.TensorProto):
        return {entry.value for entry in message.external_data if entry.key == "location"}
    locations: set[str] = set()
    for field, value in message.ListFields():
        if field.message_type is not None:
            for child in [value] if isinstance(value, Message) else value:
                locations |= _external_locations(child)
    return locations


def _download(repository: str, file: str, folder: Path | None = None) -> Path:
    """One file of a repository. The Hub's client falls back on its cache when it is offline."""
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file, local_dir=folder))
    except Exception as error:  # Its errors and those of its transports have no common base.
        raise ModelError(f"cannot get hf://{repository}/{file}: {_reason(error)}") from error


def _reason(error: Exception) -> str:
    from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

    refusal = error if isinstance(error, HfHubHTTPError) else error.__cause__
    if isinstance(refusal, HfHubHTTPError):
        status = refusal.response.status_code
        if status in (401, 403):
            return "no such repository, or it needs a token in HF_TOKEN"
        return "not found" if status == 404 else f"the Hub answered with status {status}"
    if isinstance(error, LocalEntryNotFoundError):
        return "it is not cached and the Hub cannot be reached"
    return str(error)
