from dataclasses import asdict, replace

import pytest

from npu.errors import InputError
from npu.hardware.spec import STCP920
from npu.hardware.spec_file import read_spec_file


def test_every_field_can_be_set(tmp_path):
    path = tmp_path / "card.toml"
    path.write_text("\n".join(f"{key} = {value!r}" for key, value in asdict(STCP920).items()))
    assert read_spec_file(path) == STCP920


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"], ids=repr)
def test_however_it_was_saved_a_file_names_the_card_and_keeps_the_rest(tmp_path, encoding, end):
    path = tmp_path / "慢 card.TOML"
    path.write_text("# 更慢\n\tddr_gb_per_s\t= 54\nbarrier_cycles = 0", encoding, newline=end)
    expected = replace(STCP920, product="慢 card", ddr_gb_per_s=54, barrier_cycles=0)
    assert read_spec_file(path) == expected


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"ddr_gbps = 1", 'unknown key "ddr_gbps"; did you mean "ddr_gb_per_s"'),
        (b"[zzz]\nclusters = 1", 'unknown key "zzz"; the keys are product, clusters'),
        (b"ddr_gb_per_s = 0", "must be a number from 0.1 to 100000, not 0"),
        (b"ddr_gb_per_s = nan", "not nan"),
        (b"ddr_gb_per_s = 108e9", "not 108000000000"),
        (b"clusters = 2.5", "must be a whole number"),
        (b"clusters = true", "must be a whole number"),
        (b"llb_bytes = '8 MiB'", 'must be a multiple of 1024 .* not the text "8 MiB"'),
        (b"llb_bytes = 8", "from 262144"),
        (b"mme_macs_per_cycle = 1000", "must be a multiple of 32"),
        (b"product = 1", "must be text"),
        (b"clusters: 4", "is not TOML.*line 1"),
        (b"```toml\nclusters = 4\n```", 'line 1 is "```toml"'),
        ("\nclusters =\u200b4".encode(), r'line 2 is "clusters =\\u200b4"'),
        ("clusters =\xa04".encode(), r'line 1 is "clusters =\\u00a04"'),
        ("# 更慢".encode("gbk"), "is not UTF-8"),
        ("clusters = 4".encode("utf-16"), "is not UTF-8"),
        ("clusters = 4".encode("utf-16-le"), "is not UTF-8"),
        (b"", "sets nothing"),
        pytest.param(b"#" * 100_000, "too large", id="large"),
        (None, "cannot read"),
    ],
)
def test_a_bad_file_is_named_with_what_is_wrong(tmp_path, contents, complaint):
    path = tmp_path / "card.toml"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(InputError, match=complaint) as caught:
        read_spec_file(path)
    assert str(path) in str(caught.value)
