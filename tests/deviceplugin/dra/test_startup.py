"""What stops the driver from starting."""

import asyncio

import pytest

from deviceplugin.config import load_config
from deviceplugin.dra.server import serve
from deviceplugin.plugin import run
from npu.errors import InputError, NpuError


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("cards: [{mode: dra}]", "give --node-name"),
        ("dra: {splitCards: -1}", r"\$\.dra\.splitCards"),
        ("dra: {daemonSet: a/../b}", r"\$\.dra\.daemonSet"),
        (f"dra: {{}}\nresourcePrefix: {'a' * 60}", "resourcePrefix: .* at most 59 characters"),
    ],
)
def test_a_bad_configuration_is_named(tmp_path, text, reason):
    (tmp_path / "plugin.yaml").write_text(text)
    with pytest.raises(InputError, match=reason):
        asyncio.run(run(load_config(tmp_path / "plugin.yaml"), tmp_path, tmp_path))


def test_a_missing_registry_folder_is_named(tmp_path):
    with pytest.raises(NpuError, match="--registry-dir"):
        asyncio.run(serve([], tmp_path / "missing", 0.01))
