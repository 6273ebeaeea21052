"""The files that must settle before a model is read from a path outside a repository."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from npu.errors import ModelError
from npu.runtime.loading.selection import select_model
from npu.runtime.loading.task_files import select_task_files
from npu.sources.addresses import naming_source
from npu.sources.bundle import LocalFolder
from npu.sources.local.external_data import external_files
from npu.sources.resolve import fetched, folder_of_settings, is_folder
from serving.repository.settling import Snapshot

_WEIGHTS = ("*.safetensors", "*.onnx", "*.onnx?data")


def snapshot_of_model(location: str) -> Snapshot:
    if is_folder(location):
        return _of_folder(Path(location))
    with fetched(location) as bundle, naming_source(location):
        folder = _WatchedFolder(folder_of_settings(bundle.graph_path))
        folder.seen.append(_of_graph(bundle.graph_path))
    with suppress(ModelError):
        select_task_files(folder)
    return folder.snapshot()


def _of_graph(path: Path) -> Snapshot:
    before_reading = Snapshot.of([path])
    external = Snapshot.of(path.parent / location for location in external_files(path))
    return Snapshot(before_reading.entries + external.entries)


def _of_folder(path: Path) -> Snapshot:
    """Not every file in it counts, since a log may be growing there.

    Weights count even if nothing names them yet: their copy may come before that of the settings.
    """
    folder = _WatchedFolder(path)
    with suppress(ModelError):  # They may be half-written. If not, the load reports the error.
        if (bundle := select_model(folder)).graph:
            folder.seen.extend(_of_graph(bundle.folder / name) for name in bundle.graphs)
            select_task_files(folder)
    folder.seen.append(Snapshot.of(file for each in _WEIGHTS for file in sorted(path.glob(each))))
    return folder.snapshot()


@dataclass(frozen=True)
class _WatchedFolder(LocalFolder):
    """It takes the status of each file that is asked for, present or not."""

    seen: list[Snapshot] = field(default_factory=list)

    def has(self, name: str) -> bool:
        self.seen.append(Snapshot.of([self.path / name]))
        return super().has(name)

    def snapshot(self) -> Snapshot:
        return Snapshot(tuple(entry for each in self.seen for entry in each.entries))
