"""Fetches a model's bundle from a repository on the Hub, with every file at one commit."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from npu.errors import ModelError
from npu.sources import hub
from npu.sources.addresses import naming_source
from npu.sources.bundle import (
    USUAL_FILES,
    Bundle,
    Selector,
    SettingsSelector,
    name_in_its_model,
    with_settings,
)
from npu.sources.policy import SourcePolicy
from npu.sources.transfers import Allowance, Limits, SourceDownError

_FILE_SUFFIXES = (".onnx", ".stcm")


def fetch(
    source: str,
    policy: SourcePolicy,
    limits: Limits,
    select: Selector,
    settings: SettingsSelector | None = None,
) -> Bundle:
    """The model's files in the Hub's cache. What that has already does not count to the limits."""
    wanted, allowance = hub.HubFile.parse(source), Allowance(limits)
    if wanted.name.endswith(_FILE_SUFFIXES):
        return _named_file(wanted, policy, allowance, settings)
    folder = _HubFolder(wanted, policy, allowance, USUAL_FILES)
    try:
        bundle = select(folder)
    except SourceDownError as error:
        if not wanted.name or folder.commit:
            raise
        try:
            return _named_file(wanted, policy, allowance, settings)  # A file may have any name.
        except SourceDownError:
            raise error from error.__cause__
    return folder.completed(with_settings(bundle, settings, folder))


def _folder_of(file: hub.HubFile) -> hub.HubFile:
    parent = file.name.removesuffix(name_in_its_model(Path(file.name)))
    return replace(file, name=parent.rstrip("/"))


def _named_file(
    file: hub.HubFile, policy: SourcePolicy, allowance: Allowance, settings: SettingsSelector | None
) -> Bundle:
    name = name_in_its_model(Path(file.name))
    folder = _HubFolder(_folder_of(file), policy, allowance, [name])
    folder.get(name)
    return folder.completed(with_settings(Bundle(folder.root_of(name), name), settings, folder))


class _HubFolder:
    """The first file that is found decides the commit, so no push can mix two models' files.

    Once the Hub has failed to answer, only its cache is asked. If that has one of `graphs`, there
    is a model to load, so no file that may not even exist is worth waiting out an outage for.
    """

    def __init__(
        self, place: hub.HubFile, policy: SourcePolicy, allowance: Allowance, graphs: Sequence[str]
    ) -> None:
        self._place, self._policy, self._allowance = place, policy, allowance
        self.commit = ""
        self._found: dict[str, Path] = {}
        self._absent: set[str] = set()
        self._unreachable: hub.NotCachedError | None = None
        self._unknown: list[str] = []  # Taken for absent, though the Hub has never said so.
        self._has_graph = any(hub.is_cached(self._file(each)) for each in graphs)

    def __str__(self) -> str:
        return posixpath.join(str(self._place), "")

    def has(self, name: str) -> bool:
        if name in self._found or name in self._absent:
            return name in self._found
        if not (self.commit and hub.is_known_absent(self._file(name), self.commit)):
            try:
                self._check_reachable(name)
                self.get(name)
                return True
            except hub.NotFoundError:
                pass
            except hub.NotCachedError as error:
                self._unreachable = self._unreachable or error
                self._unknown.append(name)
        self._absent.add(name)
        return False

    def root_of(self, name: str) -> Path:
        return self._found[name].parents[len(Path(name).parts) - 1]

    def lacking(self, explanation: str) -> ModelError:
        if self._unreachable:
            return SourceDownError(str(self._unreachable))
        return SourceDownError(f"{str(self).rstrip('/')}: {explanation}")

    def get(self, name: str, use_read_only: bool = True) -> None:
        file, offline = self._file(name), bool(self._unreachable)
        self._policy.check(str(file))
        path = hub.download(file, self._allowance, self.commit, offline, use_read_only)
        self._found[name] = path
        if not self.commit:
            self.commit = path.parents[len(Path(file.name).parts) - 1].name

    def completed(self, bundle: Bundle) -> Bundle:
        """Fetch its graph's external data, and see that all its files are in one folder."""
        from npu.sources.local.external_data import external_files

        try:
            self._check_nothing_is_missed()
        except SourceDownError as error:
            if bundle.is_language_model:
                raise
            bundle = replace(bundle, settings=(), problem=str(error), is_outage=True)
        weights = []
        for graph in bundle.graphs:
            with naming_source(str(self._file(graph))):
                locations = external_files(self._found[graph])
            weights += [(Path(graph).parent / each).as_posix() for each in locations]
        for name in weights:
            self._policy.check(str(self._file(name)))
        for name in weights:
            self.get(name)
        if not (names := (*weights, *bundle.names)):
            return bundle
        if len(set(map(self.root_of, names))) > 1:
            for name in names:  # A read-only cache has only some of them.
                self.get(name, use_read_only=False)
        return replace(bundle, folder=self.root_of(names[0]))

    def _check_reachable(self, name: str) -> None:
        asks_anyway = self._allowance.limits.revalidates
        if self._has_graph and not (self._unreachable or asks_anyway or hub.is_offline()):
            self._policy.check(str(file := self._file(name)))
            if not hub.is_cached(file, self.commit):
                hub.check_reachable(file, self.commit)

    def _check_nothing_is_missed(self) -> None:
        """A model without its chat template, say, would load and then write the wrong text."""
        missed = [x for x in self._unknown if not hub.is_known_absent(self._file(x), self.commit)]
        if missed and not hub.is_offline():
            raise SourceDownError(
                f"{self._unreachable}; if the repository has no {' or '.join(missed)}, "
                "HF_HUB_OFFLINE=1 loads what is cached"
            )

    def _file(self, name: str) -> hub.HubFile:
        return replace(self._place, name=posixpath.join(self._place.name, name))
