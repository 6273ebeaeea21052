"""Credentials for models' sources: environment variables, and a folder with a file for each."""

import re
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from npu.errors import InputError, ModelError, NpuError
from npu.sources.policy import Prefix, SourcePolicy, parse_tokens
from serving.telemetry.redaction import without_credentials

_TOKENS, _AUTHORITY = "STC_SOURCE_TOKENS", "STC_SOURCE_AUTHORITY"
_SECRET_VARIABLE = re.compile(r"(HF|HUGGING_FACE|AWS)_\w*(TOKEN|KEY|KEY_ID)")
# Hiding anything shorter would garble the message, and protect nothing.
_MIN_SECRET_CHARACTERS = 4


@dataclass(frozen=True, repr=False)
class DownloadCredentials:
    """What one download is given. `variables` are for the process that does it."""

    variables: Mapping[str, str]
    tokens: tuple[tuple[Prefix, str], ...]
    authority: str

    def added_to(self, policy: SourcePolicy) -> SourcePolicy:
        return replace(policy, tokens=self.tokens, authority=self.authority)

    @contextmanager
    def hidden_in_errors(self) -> Iterator[None]:
        """Libraries and servers quote the headers and keys that they reject."""
        try:
            yield
        except NpuError as error:
            values = [v for name, v in self.variables.items() if _SECRET_VARIABLE.fullmatch(name)]
            secrets = " ".join([*values, *(token for _, token in self.tokens)]).split()
            text = without_credentials(str(error))
            for secret in sorted(secrets, key=len, reverse=True):
                if len(secret) >= _MIN_SECRET_CHARACTERS:
                    text = text.replace(secret, "...")
            raise type(error)(text) from None


@dataclass(frozen=True)
class SourceCredentials:
    """A file in `folder` takes the place of the variable that has its name."""

    environ: Mapping[str, str] = field(default_factory=dict, repr=False)
    folder: Path | None = None

    def read(self) -> DownloadCredentials:
        """As they are now. No error repeats a value."""
        variables = {**self.environ, **(_variables_in(self.folder) if self.folder else {})}
        try:
            tokens = parse_tokens(variables.get(_TOKENS, ""))
        except InputError as error:
            raise ModelError(f"{_TOKENS}: {error}") from error
        if authority := variables.get(_AUTHORITY, ""):
            try:
                ssl.create_default_context(cadata=authority)
            except (ssl.SSLError, TypeError) as error:
                raise ModelError(f"{_AUTHORITY}: expected certificates in PEM") from error
        return DownloadCredentials(variables, tokens, authority)


def _variables_in(folder: Path) -> dict[str, str]:
    # The kubelet switches this link to change a Secret, so a key and its id are read from one side.
    current = folder / "..data"
    try:
        files = list((current.resolve() if current.is_dir() else folder).iterdir())
        variables = {x.name: _value_of(x) for x in files if x.name.isidentifier() and x.is_file()}
    except OSError as error:
        raise ModelError(
            f"--credentials-dir: cannot read {error.filename}: {error.strerror}"
        ) from error
    # Python prefers a proxy's variable in lower case, which the environment may have too.
    return {k.lower(): v for k, v in variables.items() if k.endswith("_PROXY")} | variables


def _value_of(file: Path) -> str:
    text = file.read_bytes().decode("utf-8-sig", errors="replace")
    if "\0" in text or "\ufffd" in text:
        raise ModelError(f"--credentials-dir: {file.name}: expected text in UTF-8")
    return text.strip()
