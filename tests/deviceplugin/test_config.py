import re

import msgspec
import pytest

from deviceplugin.config import Config, load_config
from npu.errors import InputError
from npu.hardware.faults.injection import HealthPolicy
from tests.support.manuals import code_blocks


@pytest.fixture
def load(tmp_path):
    def from_text(text, encoding="utf-8"):
        (path := tmp_path / "插件 (copy 2).YAML").write_bytes(text.encode(encoding))
        return load_config(path)

    return from_text


def test_an_empty_file_means_one_whole_card(load):
    assert [group.mode for group in load("").group_of_each_card()] == ["whole"]


def test_the_manuals_example_loads_and_shows_the_defaults(load):
    [(_, text)] = code_blocks("kubernetes/plugin.md", "yaml")
    config = load(text)
    modes = [group.mode for group in config.group_of_each_card()]
    assert modes == ["whole", "whole", "cluster", "shared"]
    assert config == Config(cards=config.cards)


def test_the_manuals_dra_section_turns_the_driver_on(load):
    [(_, text)] = code_blocks("kubernetes/dra.md", "yaml")
    assert load(text).uses_dra


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"], ids=repr)
def test_a_file_loads_however_it_was_saved(load, encoding, line_end):
    text = "# 两张卡\ncards:\n  - count: 2\n    mode: shared\nhealth:\n  holdSeconds: 2.5\n"
    expected = {"cards": [{"count": 2, "mode": "shared"}], "health": {"holdSeconds": 2.5}}
    assert load(text.replace("\n", line_end), encoding) == msgspec.convert(expected, Config)


def test_numbers_are_read_as_people_mean_them(load):
    health = load("health: {holdSeconds: 1e-07, eccThreshold: 0100}").health
    assert (health.hold_seconds, health.ecc_threshold) == (1e-7, 100)


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_another_encoding_is_refused(load, encoding):
    with pytest.raises(InputError, match="is not UTF-8 text"):
        load("# 两张卡\n", encoding)


def test_the_health_settings_become_the_policy(load):
    config = load(
        "health: {holdSeconds: 0.5, eccThreshold: 2, quarantineFailures: 3, "
        "quarantineWindowSeconds: 4}"
    )
    assert config.health.policy() == HealthPolicy(0.5, 2, 3, 4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("card: []", "unknown field `card`"),
        ('"a\\nb": 1', r"unknown field `a\nb`"),
        ("placement: tight", "`$.placement`; expected pack or spread"),
        ("cards: 2", "Expected `array`, got `int` - at `$.cards`"),
        ("cards: [2]", "Expected `object`, got `int` - at `$.cards[0]`"),
        ("cards: [{}, {count: yes}]", "$.cards[1].count`"),
        ("cards: [{count: -1}]", "$.cards[0].count`"),
        ("cards: [{count: 40}, {count: 40}]", "cards: a node has at most 64 cards, not 80"),
        ("cards: [{replicas: 2}]", "`mode: shared` has replicas - at `$.cards[0]`"),
        ("cards: [{mode: shared, replicas: 16384}]", "$.cards[0].replicas`"),
        ("health: {holdSeconds: .nan}", "$.health.holdSeconds`"),
        ("health: {eccThreshold: 0}", "$.health.eccThreshold`"),
        ("resourcePrefix: Stream.com/npu", "resourcePrefix: expected a lower-case DNS name"),
        ("resourcePrefix: npu.kubernetes.io", "resourcePrefix: Kubernetes reserves"),
        ("cards: []\ncards: []", '"cards" is given twice'),
        ("- a list", "Expected `object`, got `array`"),
        ('cards: [{count: "2"}]', "Expected `int`, got `str`"),
        ("placement: Spread", "Invalid enum value 'Spread'"),
        ("```yaml\ncards: []\n```", 'line 1 is "```yaml"'),
        ("health:\n    holdSeconds: 1\n\teccThreshold: 2", "use plain spaces, not tabs"),
        ("cards:\t[]", "use plain spaces, not tabs"),
        ("health:\n\xa0\xa0holdSeconds: 1", "no-break spaces as on line 2"),
        ("placement:\xa0pack", "no-break spaces as on line 1"),
        ("placement:\xa0pack\ncards: []", "no-break spaces as on line 1"),
        ("cards: [", "not valid YAML"),
        ("cards: !!bool x", "not valid YAML"),
        ("cards: !!map x", "not valid YAML"),
        ("cards: !!set [x]", "not valid YAML"),
        ("\0", "not UTF-8 text"),
        pytest.param("[" * 600, "not valid YAML", id="deep"),
        pytest.param("#" * 100_000, "too large", id="long"),
    ],
)
def test_bad_configuration_is_refused_naming_the_field(load, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(text)


def test_a_missing_file_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"cannot read .*absent\.yaml"):
        load_config(tmp_path / "absent.yaml")
