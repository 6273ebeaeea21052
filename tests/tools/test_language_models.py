"""`stc chat`, and what the other commands say of a language model."""

import io
import json
import shlex
import signal
import sys
from dataclasses import replace

import onnx
import pytest

import npu
from npu.errors import DeviceMemoryError, InputError
from npu.generation.generator import TextGenerator
from npu.hardware.spec import STCP920
from npu.tools import chat as chat_command
from npu.tools import main
from tests.support.audio import write_whisper
from tests.support.checkpoints import write_checkpoint
from tests.support.daemons import at_a_terminal
from tests.support.generation_cores import finished, new_core, prompt, request, tiny_model
from tests.support.manuals import code_blocks
from tests.support.onnx_models import small_classifier
from tests.support.small_ddr import usages

GREEDY = "--temperature", "0", "--max-tokens", "20"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tiny_model().save(path := tmp_path_factory.mktemp("models") / "tiny.stcm")
    return str(path)


@pytest.fixture
def stc(monkeypatch, capsys, tmp_path):
    """Runs a command in this process. Gives its output, and the notes or the error."""
    monkeypatch.chdir(tmp_path)

    def run(*words, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["stc", *map(str, words)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as ending:
            main.main()
        out, notes = capsys.readouterr()
        return out, ending.value.code or notes

    return run


@pytest.fixture
def asked(monkeypatch):
    """The text of each prompt that is generated from, and the reply."""
    found, real = [], TextGenerator.generate

    def generate(self, tokens, **settings):
        decode = self._driver.core.tokeniser.decode
        reply = "".join(real(self, tokens, **settings))
        found.append((decode(tokens, skip_special_tokens=False), reply))
        return real(self, tokens, **settings)

    monkeypatch.setattr(TextGenerator, "generate", generate)
    return found


def turn(role, text):
    return f"<|im_start|>{role}\n{text}<|im_end|>\n"


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_each_piped_line_is_a_turn_of_one_conversation(stc, saved, asked, end):
    lines = f"\ufeffHello é{end}{end}Why?".encode()
    out, notes = stc("chat", saved, *GREEDY, "--system", "Be brief.", stdin=lines)
    (_, first), (whole, second) = asked
    turns = ("system", "Be brief."), ("user", "Hello é"), ("assistant", first), ("user", "Why?")
    assert whole == "".join(turn(*each) for each in turns) + "<|im_start|>assistant\n"
    assert (out, notes) == (chat_command._harmless(f"{first}\n{second}\n"), "")


def test_a_models_control_characters_are_spelt_out(stc, saved, asked):
    out, _ = stc("chat", saved, "-p", "Hello", "--temperature", 100, "--seed", 1, stdin=b"unread")
    [(_, reply)] = asked
    assert {"\x1b", "\x07", "\x08", "\r"} & set(reply)
    assert not {*map(chr, range(32)), *map(chr, range(127, 160))} & set(out) - {"\n", "\t"}
    assert chat_command._harmless("\x1b[2J\x9b\té\r\n") == "\\x1b[2J\\x9b\té\n"


def test_the_oldest_turns_are_forgotten_when_the_context_is_full(stc, saved, asked):
    lines = b"".join(letter * 400 + b"\n" for letter in (b"X", b"Y", b"Z")) + b"W" * 1100
    _, error = stc("chat", saved, *GREEDY, "--system", "Be brief.", stdin=lines)
    assert [each in asked[2][0] for each in ("brief", "XXX", "YYY", "ZZZ")] == [1, 0, 1, 1]
    assert "maximum context length is 1024" in error


def test_a_base_model_continues_each_line(stc, asked):
    replace(tiny_model(), files=tiny_model().files | {"tokenizer_config.json": b"{}"}).save(
        "b.stcm"
    )
    _, notes = stc("chat", "b.stcm", *GREEDY, stdin=b"Once upon\nThe rain\n")
    assert [text for text, _ in asked] == ["Once upon", "The rain"]
    assert "no chat template" in notes
    assert "--system needs a chat template" in stc("chat", "b.stcm", "--system", "Be brief.")[1]


def test_bad_settings_and_input_get_a_clear_error(stc, saved):
    assert "top_p must be a number from 0 to 1" in stc("chat", "absent", "--top-p", 2)[1]
    assert "not UTF-8" in stc("chat", saved, stdin=b"caf\xe9\n")[1]


def test_at_a_terminal_ctrl_c_stops_only_the_reply_and_ctrl_d_ends(tmp_path):
    def never_ends(tensors):
        tensors["lm_head.weight"][:] = 0
        tensors["lm_head.weight"][100], tensors["lm_head.weight"][101] = 1, -1
        return tensors

    folder = write_checkpoint(tmp_path, edit=never_ends, max_position_embeddings=2**19)
    with at_a_terminal("chat", folder, "--temperature", "0") as (process, until, type_in):
        for _ in range(2):
            until(">>> ")
            type_in("Hello\n")
            until("\ufffd")
            process.send_signal(signal.SIGINT)
        until(">>> ")
        type_in("\x04")
        assert process.wait(60) == 0


def test_an_estimate_is_what_the_cards_counters_then_count(stc, saved, use_card):
    out, _ = stc("estimate", saved, "--prompt-tokens", 600, "--batch", "1,8", "--json")
    (one, eight), node = json.loads(out), use_card(STCP920)
    core, totals = new_core(), []
    for max_tokens in (1, 2):
        finished(core, request(prompt(600, max_tokens), max_tokens))
        totals.append(usages(node)[0].counters.cycles / STCP920.frequency_mhz / 1000)
    assert one["time_to_first_token_ms"] == pytest.approx(totals[0], rel=1e-4)
    assert one["inter_token_latency_ms"] == pytest.approx(totals[1] - 2 * totals[0], rel=1e-3)
    assert eight["tokens_per_s"] == pytest.approx(8000 / eight["inter_token_latency_ms"])
    assert one["tokens_per_s"] < eight["tokens_per_s"] == eight["card_tokens_per_s"] / 4
    assert eight["memory_bytes"]["kv_cache"] == 8 * 19 * core.decoder.block_bytes


def test_an_estimate_is_printed_and_refuses_what_does_not_apply(stc, saved):
    assert "prompt       256 tokens\nfirst token" in stc("estimate", saved)[0]
    out, error = stc("estimate", saved, "--batch", "2,1000000")
    assert out.splitlines()[-1].split()[0] == "2"
    assert "at batch 1000000" in error
    assert "leaves no room" in stc("estimate", saved, "--prompt-tokens", 1024)[1]
    assert "takes --prompt-tokens" in stc("estimate", saved, "--clusters", 2)[1]
    onnx.save(small_classifier(), "m.onnx")
    assert "is for language models" in stc("estimate", "m.onnx", "--prompt-tokens", 5)[1]


def test_a_profile_is_of_a_decode_or_a_prefill_step(stc, saved):
    assert stc("prof", "record", saved, "--batch", 3, "--prompt-tokens", 40, "--runs", 1)[1] == ""
    decode = json.loads(stc("prof", "summary", "--json")[0])
    assert decode["inputs"][0] == {"name": "tokens", "shape": [3, 1], "made_up": True}
    assert "layers.1.mlp" in stc("prof", "detail", "--by", "node")[0]
    for view in (["summary"], ["detail"], ["detail", "--by", "operator"], ["dump"], ["report"]):
        assert stc("prof", *view)[1] == ""
    prefill = npu.profile(tiny_model(), step="prefill", prompt_tokens=40, runs=1).summary()
    assert prefill["inputs"][0]["shape"] == [1, 40]
    assert prefill["modelled"]["macs"] > 5 * decode["modelled"]["macs"]
    with pytest.raises(DeviceMemoryError):
        npu.profile(tiny_model(), batch=10**6)
    with pytest.raises(InputError, match="are for language models"):
        npu.profile(small_classifier(), step="decode")


def test_inspect_shows_the_context_and_the_program(stc, saved):
    found = json.loads(stc("inspect", saved, "--json")[0])["language_model"]
    assert (found["context_length"], found["kv_cache_bytes_per_token"]) == (1024, 512)
    assert "context     1,024 tokens" in stc("inspect", saved)[0]
    assert "attention" in stc("inspect", saved, "--program")[0]
    assert "list it with --program" in stc("inspect", saved, "--schedule")[1]


def test_an_encoder_decoder_is_never_passed_off_as_its_encoder(stc, tmp_path):
    folder = write_whisper(tmp_path / "whisper")
    for command in (["estimate"], ["prof", "record"]):
        assert "would leave out its decoder" in stc(*command, folder, "--dim", "batch=1")[1]
    assert "latency" in stc("estimate", folder / "encoder_model.onnx", "--dim", "batch=1")[0]
    summary = stc("inspect", folder)[0]
    assert 'the graph "step"' in summary
    assert "preprocessor_config.json" in summary


def test_the_manuals_commands_and_python_run(stc, tmp_path):
    page, published = "generation/python.md", "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = str(write_checkpoint(tmp_path / "tiny", max_position_embeddings=1024))
    for _, block in code_blocks(page, "sh"):
        for line in block.replace(published, folder).splitlines():
            _, notes = stc(*shlex.split(line)[1:], stdin=b"Hello\n")
            assert notes == "" or notes.startswith("note: "), line
    [(_, code)], names = code_blocks(page), {}
    exec(code.replace(published, folder), names)
    assert [each.finish_reason for each in names["streams"]] == ["length"] * 2


def test_the_manuals_command_saves_a_model_that_chats(stc, tmp_path):
    _, command, _, *options = shlex.split(code_blocks("generation/models.md", "sh")[0][1])
    stc(command, str(write_checkpoint(tmp_path / "tiny")), *options)
    assert stc("chat", options[-1], "-p", "Hello", "--seed=0", "--max-tokens=8")[0].strip()
