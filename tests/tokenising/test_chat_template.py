"""Chat templates: how they are found and rendered, and what bounds them."""

import json
from pathlib import Path

import pytest

from npu.errors import InputError, ModelError, PromptTooLongError
from npu.tokenising import sandbox
from npu.tokenising.tokeniser import Tokeniser
from tests.support.generation_cores import tiny_model

MESSAGES = [
    {"role": "system", "content": " Be <brief> & kind. ", "name": None},
    {"role": "user", "content": "é {{ 1 + 1 }}"},
    {"role": "assistant", "content": "<think>a</think>b"},
    {"role": "user", "content": "Why?"},
]
# It uses all that transformers adds to Jinja.
RICH = """{{ bos_token }}{% set state = namespace(turns=0) %}
{% for message in messages %}
    {% if message.role == 'system' %}
{{ message | tojson }}{{ {'b': 1, 'a': [2]} | tojson(indent=1) }}
        {% continue %}
    {% elif message.role == 'assistant' %}
        {% generation %}
{{ message.content.split('</think>')[-1] | trim + eos_token }}
        {% endgeneration %}
    {% else %}
        {% set state.turns = state.turns + 1 %}
[{{ state.turns }}] {{ message['content'] }}
    {% endif %}
{% endfor %}
{{ tools is none }} {{ strftime_now('%C') }}
{%- if add_generation_prompt and enable_thinking is false %} quickly{% endif %}
"""
RENDERED = (
    '<|im_start|>{"role": "system", "content": " Be <brief> & kind. "}{\n "b": 1,\n "a": [\n  2\n'
    " ]\n}\n[1] é {{ 1 + 1 }}\nb<|im_end|>\n[2] Why?\nTrue 20 quickly"
)
TOKENS = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}


def template(source, **files):
    config = json.dumps({"chat_template": source, **TOKENS}).encode()
    return Tokeniser(tiny_model().files | {"tokenizer_config.json": config, **files})


def render(found, messages=MESSAGES, **variables):
    tokens = found.encode_chat(messages, 1000, chat_template_kwargs=variables)
    return found.decode(tokens, skip_special_tokens=False)


def test_it_renders_with_transformers_settings_and_functions():
    assert render(template(RICH), enable_thinking=False) == RENDERED


@pytest.mark.slow
def test_transformers_renders_the_same(tmp_path):
    from transformers import AutoTokenizer

    from tests.support.checkpoints import write_checkpoint

    theirs = AutoTokenizer.from_pretrained(write_checkpoint(tmp_path))
    settings = {"tokenize": False, "add_generation_prompt": True, "enable_thinking": False}
    assert theirs.apply_chat_template(MESSAGES, chat_template=RICH, **settings) == RENDERED


def test_a_file_wins_over_the_config_where_templates_may_have_names():
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "usual"}]
    found = template(named)
    assert (render(found), render(found, tools=[])) == ("usual", "tools")
    assert render(template(named, **{"chat_template.jinja": b"file"})) == "file"


def test_a_model_with_no_template_says_so():
    with pytest.raises(InputError, match="has no chat template"):
        render(template(None))


def test_errors_say_whether_the_template_or_the_messages_are_wrong():
    with pytest.raises(ModelError, match="not valid Jinja: line 2"):
        render(template("\n{% for %}"))
    refusing = template("{{ raise_exception('Roles must alternate\x1b[2J') }}")
    with pytest.raises(InputError, match=r'refused the messages: "Roles must alternate\\u001b'):
        render(refusing)
    for messages in ([], ["Hello"], [{"content": "Hello"}], [{"role": "user", "name": {1}}]):
        with pytest.raises(InputError, match=r"must be a list such as|only what JSON can hold"):
            render(refusing, messages)
    with pytest.raises(InputError, match="content of a message must be a string"):
        render(refusing, [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}])


def test_a_templates_process_has_no_credentials(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("TZ", "UTC-3")
    found = template("Hello")
    environ = Path(f"/proc/{found._sandbox._process._child.pid}/environ").read_bytes()
    assert b"TZ=UTC-3" in environ
    assert b"hf_secret" not in environ


def test_a_template_is_bounded_and_the_next_caller_is_served(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_PROMPT_CPU_S", 0.2)
    cases = {
        "loops": "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "repeats": "{{ case * 10**9 }}",
        "pads": "{{ case | center(10**9) }}",
        "recurses": "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "reaches": "{{ case.__class__.__name__ }}",
        "changes": "{{ messages.pop() }}",
        "rambles": "{{ case * 10**6 }}",
        "behaves": "fine",
    }
    found = template("".join(f"{{% if case == '{x}' %}}{cases[x]}{{% endif %}}" for x in cases))
    for case in list(cases)[:3]:
        with pytest.raises(InputError, match=r"needs more than 0\.2 s or 256 MiB"):
            render(found, case=case)
    for case in list(cases)[3:6]:
        with pytest.raises(InputError, match=r"recursion|unsafe"):
            render(found, case=case)
    with pytest.raises(PromptTooLongError):
        render(found, case="rambles")
    assert render(found, case="behaves") == "fine"
