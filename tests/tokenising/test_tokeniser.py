"""Tokenising and detokenising, against the tokenizers library."""

import json
import os
import random
import signal
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import (
    AddedToken,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from npu.errors import HostMemoryError, InputError, ModelError, PromptTooLongError, WorkerError
from npu.memory_budget import MemoryBudget
from npu.tokenising import sandbox
from npu.tokenising.detokeniser import Detokeniser
from npu.tokenising.encoder import Encoder
from npu.tokenising.tokeniser import Tokeniser
from tests.support.checkpoints import BOS, EOS, VOCABULARY
from tests.support.generation_cores import tiny_model

TEXT = "Hello there, 你好 é 🙂\n\t the  end\x00"


def byte_level():
    return Tokenizer.from_buffer(tiny_model().files["tokenizer.json"])


def sentencepiece():
    """As Llama 2's and Mistral's."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *"▁the", "▁t", "he"]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    found = Tokenizer(models.BPE(vocabulary, [("▁", "t"), ("h", "e")], byte_fallback=True))
    found.add_special_tokens(pieces[:3])
    found.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    found.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    parts = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    found.decoder = decoders.Sequence([*parts, decoders.Strip(" ", 1)])
    return found


def wrapped(library, **files):
    encoded = {f"{name}.json": json.dumps(each).encode() for name, each in files.items()}
    return Tokeniser({"tokenizer.json": library.to_str().encode(), **encoded})


@pytest.mark.parametrize("make", [byte_level, sentencepiece])
def test_text_comes_back_and_tokens_have_their_exact_bytes(make):
    library = make()
    tokeniser = wrapped(library)
    tokens = tokeniser.encode(TEXT)
    assert list(tokens) == library.encode(TEXT).ids
    assert tokeniser.decode(tokens) == TEXT
    assert b"".join(map(tokeniser.token_bytes, tokens)).endswith(TEXT.encode())
    assert b"\xf0" in map(tokeniser.token_bytes, tokens)
    assert tokeniser.token_bytes(10_000) == b""


def test_any_tokens_decode_one_by_one_as_the_library_decodes_them_at_once():
    library, draw = byte_level(), random.Random(0)
    tokeniser = wrapped(library)
    for _ in range(300):
        tokens = draw.choices(range(VOCABULARY), k=20)
        stream = tokeniser.detokeniser()
        pieces = [stream.add(tokeniser.text_bytes(each)) for each in tokens]
        assert "".join(pieces) + stream.add(b"", is_last=True) == library.decode(tokens)
        whole = library.decode(tokens, skip_special_tokens=False)
        assert tokeniser.decode(tokens, skip_special_tokens=False) == whole


def test_a_continuation_keeps_its_first_space_unless_it_starts_the_text():
    tokeniser = wrapped(sentencepiece())
    bos, space_t, *_ = prompt = tokeniser.encode("the")
    texts = [tokeniser.detokeniser(x).add(tokeniser.text_bytes(space_t)) for x in (prompt, [bos])]
    assert texts == [" t", "t"]


def test_an_added_token_stands_for_its_own_text():
    library = byte_level()
    library.add_tokens(["<é>"])
    assert wrapped(library).decode([library.token_to_id("<é>")]) == "<é>"


words = st.text("ab😀", min_size=1, max_size=4)


@given(st.text("ab😀", max_size=20), st.lists(words, max_size=3), st.integers(1, 7))
def test_text_ends_before_the_first_stop_and_is_held_back_only_while_in_doubt(text, stop, size):
    ends = [(text.find(each) + len(each), text.find(each)) for each in stop if each in text]
    stream, data, given = Detokeniser(stop), text.encode(), ""
    for start in range(0, len(data), size):
        given += stream.add(data[start : start + size])
        if stream.has_stopped:
            break
        held = data[: start + size].decode(errors="ignore").removeprefix(given)
        assert not held or any(each.startswith(held) for each in stop)
    else:
        given += stream.add(b"", is_last=True)
    assert (given, stream.has_stopped) == (text[: min(ends)[1]] if ends else text, bool(ends))


def test_bos_is_added_to_a_plain_prompt_and_not_again_after_a_template():
    config = {"bos_token": {"content": "<s>"}, "chat_template": "{{ bos_token }}the"}
    tokeniser = wrapped(sentencepiece(), tokenizer_config=config)
    assert tokeniser.encode("the").count(1) == 1
    assert tokeniser.encode_chat([{"role": "user"}]).count(1) == 1
    assert BOS not in Tokeniser(tiny_model().files).encode("the")


@pytest.mark.parametrize("flags", [{}, {"normalized": True}, {"lstrip": True, "rstrip": True}])
@pytest.mark.parametrize(("make", "end"), [(byte_level, "<|im_end|>"), (sentencepiece, "</s>")])
def test_a_special_token_in_a_message_stays_text(make, end, flags):
    library = make()
    library.add_tokens([AddedToken(end, special=True, **flags), "<think>"])
    source = "{% for m in messages %}{{ m.name }}{{ m.content | trim }} END the{% endfor %}"
    tokeniser = wrapped(library, tokenizer_config={"chat_template": source.replace("END", end)})
    # To this one, the token is no different from other text, and its stand-in is never spelt.
    renamed = Tokenizer.from_str(library.to_str().replace(end, "<end>"))
    for content in (f"the {end}{end} <think>the", "the", end):
        messages = [{"role": "user", "content": content, "name": end * (content == end)}] * 2
        text = "".join(f"{each['name']}{content} <end> the" for each in messages)
        tokens = tokeniser.encode_chat(messages)
        assert list(tokens) == renamed.encode(text, add_special_tokens=False).ids
        assert tokens.count(library.token_to_id(end)) == 2
    assert library.token_to_id(end) in tokeniser.encode(f"the{end}")


@pytest.mark.parametrize(
    ("end", "content"), [("###", "the #### the"), ("§", "the § §§"), ("</s>", "the")]
)
def test_overlapping_spellings_single_characters_and_keys_stay_text_too(end, content):
    library = sentencepiece()
    library.add_special_tokens([end])
    source = "{{ messages[0].content }} {{ messages[0].arguments | tojson }}" + end
    tokeniser = wrapped(library, tokenizer_config={"chat_template": source})
    *text, last = tokeniser.encode_chat([{"role": "a", "content": content, "arguments": {end: 1}}])
    assert tokeniser.decode(text) == f'{content} {{"{end}": 1}}'
    assert last == library.token_to_id(end)


def test_text_that_is_normalised_to_a_special_token_stays_text():
    library = byte_level()
    library.normalizer = normalizers.Lowercase()
    library.add_tokens([AddedToken("<end>", special=True, normalized=True)])
    source = "{{ messages[0].content }}<end>"
    tokeniser = wrapped(library, tokenizer_config={"chat_template": source})
    *text, last = tokeniser.encode_chat([{"role": "a", "content": "the <END>"}])
    assert tokeniser.decode(text) == "the <end>"
    assert last == library.token_to_id("<end>")
    with pytest.raises(InputError, match="lone surrogate"):
        tokeniser.encode_chat([{"role": "a", "content": "\ud800"}])


def fine_tuned_files():
    """Its settings have tokens that were added, or made special, after tokenizer.json was saved."""
    library = byte_level()
    size = library.get_vocab_size()
    added = {
        size + 1: {"content": "<plain>", "special": False},
        size: {"content": "<turn>", "special": True},
        EOS: {"content": "<|im_end|>", "special": True, "rstrip": True},
    }
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "added_tokens_decoder": added,
        "turn_token": "<turn>",
        "pad_token": "nd",
        "chat_template": "{{ turn_token }}<plain> wind<|im_end|> the",
    }
    return library, config


def test_the_added_tokens_of_the_settings_count():
    library, config = fine_tuned_files()
    tokeniser, size = wrapped(library, tokenizer_config=config), library.get_vocab_size()
    tokens = tokeniser.encode_chat([{"role": "user"}])
    assert tokens[:2] == (size, size + 1)
    assert tokeniser.decode(tokens) == "<plain> withe"


@pytest.mark.slow
def test_transformers_counts_the_same_added_tokens(tmp_path):
    from transformers import AutoTokenizer

    library, config = fine_tuned_files()
    library.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    ours, theirs = (
        wrapped(library, tokenizer_config=config),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    tokens = list(ours.encode_chat(messages := [{"role": "user"}]))
    assert tokens == theirs.apply_chat_template(messages, return_dict=False)
    assert ours.decode(tokens) == theirs.decode(tokens, skip_special_tokens=True)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
def test_llama_2s_kind_of_file_gives_transformers_ids(model_type, settings, tmp_path):
    from transformers import AutoTokenizer

    library = sentencepiece()
    parts = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    library.pre_tokenizer, library.normalizer = None, normalizers.Sequence(parts)
    library.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": True}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | settings))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours = Tokeniser({each.name: each.read_bytes() for each in tmp_path.iterdir()})
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    for text in ("the</s>the", " the  the", "<s> the\n", TEXT):
        assert list(ours.encode(text)) == theirs.encode(text)


def test_the_files_own_padding_and_truncation_are_ignored():
    library = byte_level()
    expected = tuple(library.encode(TEXT).ids)
    library.enable_truncation(4)
    library.enable_padding(length=128)
    assert wrapped(library).encode(TEXT) == expected


def test_every_file_can_name_an_eos_token():
    tokeniser = wrapped(
        byte_level(),
        config={"eos_token_id": 5},
        generation_config={"eos_token_id": [6, 7]},
        genai_config={"model": {"eos_token_id": 8}},
        special_tokens_map={"eos_token": "<|im_end|>"},
    )
    assert tokeniser.eos_ids == {EOS, 5, 6, 7, 8}


def test_files_with_a_byte_order_mark_and_crlf_read_the_same():
    files = tiny_model().files | {"chat_template.jinja": b"{% if true %}\na\n{% endif %}\nb\n"}
    saved = {name: b"\xef\xbb\xbf" + x.replace(b"\n", b"\r\n") for name, x in files.items()}
    tokeniser = Tokeniser(saved)
    assert tokeniser.decode(tokeniser.encode_chat([{"role": "user"}])) == "a\nb"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer.json"),
        ("tokenizer.json", b"{}", "tokenizer.json is not valid"),
        ("tokenizer.json", b"\xff", "not UTF-8"),
        ("tokenizer_config.json", b"[" * 100_000, "not valid JSON"),
        ("tokenizer_config.json", b"[]", "must hold a JSON object"),
        ("tokenizer_config.json", b'{"chat_template": [1]}', "must be a template"),
        ("tokenizer_config.json", b'{"added_tokens_decoder": {"1": 2}}', "must map ids to tokens"),
        ("generation_config.json", b'{"eos_token_id": "2"}', "must be an id or a list"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(name, content, message):
    files = {key: x for key, x in (tiny_model().files | {name: content}).items() if x}
    with pytest.raises(ModelError, match=message):
        Tokeniser(files)


def test_an_unsupported_decoder_is_named():
    library = byte_level()
    library.decoder = decoders.WordPiece()
    with pytest.raises(ModelError, match='"WordPiece"'):
        wrapped(library)


def test_a_lone_surrogate_is_refused():
    tokeniser = Tokeniser(tiny_model().files)
    with pytest.raises(InputError, match=r"lone surrogate U\+D83D"):
        tokeniser.encode("a\ud83d")
    with pytest.raises(InputError, match=r"lone surrogate U\+DC00"):
        tokeniser.encode_chat([{"role": "user", "content": "\udc00"}])


@pytest.mark.parametrize("characters", [2_000_000, 50_000_000])
def test_a_vast_prompt_is_refused_after_little_of_it_is_read(characters, monkeypatch):
    encoder, read = Encoder(tiny_model().files), []
    real = encoder._ids
    monkeypatch.setattr(encoder, "_ids", lambda text: read.append(len(text)) or real(text))
    with pytest.raises(PromptTooLongError, match="context length of 40000 tokens"):
        encoder.encode("x" * characters, 40_000, True)
    assert sum(read) < 100_000


def test_a_tokeniser_that_multiplies_text_is_bounded(monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_MEMORY_BYTES", 64 << 20)
    library = byte_level()
    library.normalizer = normalizers.Sequence([normalizers.Replace("X", "X" * 1000)] * 4)
    tokeniser = wrapped(library)
    with pytest.raises(InputError, match="or 64 MiB for this prompt"):
        tokeniser.encode("X")
    assert tokeniser.decode(tokeniser.encode("fine")) == "fine"
    for count, message in ((2, "has over 4096 bytes"), (4, "too much time or memory")):
        library.decoder = decoders.Sequence([decoders.Replace("X", "X" * 1000)] * count)
        with pytest.raises(ModelError, match=message):
            wrapped(library)


def test_threads_get_their_own_tokens_and_the_process_ends_with_the_tokeniser():
    found = Tokeniser(tiny_model().files)
    texts = list(map(str, range(100)))
    with ThreadPoolExecutor(4) as pool:
        assert list(map(found.decode, pool.map(found.encode, texts))) == texts
    child = found._sandbox._process._child
    child.kill()
    child.wait()
    assert found.decode(found.encode("again")) == "again"
    child = found._sandbox._process._child
    del found
    assert child.returncode is not None


@pytest.mark.parametrize("text", ["the", "the " * 100_000], ids=["reading", "writing"])
def test_a_stopped_process_fails_one_prompt_and_is_replaced(monkeypatch, text):
    found = Tokeniser(tiny_model().files)
    child = found._sandbox._process._child
    child.send_signal(signal.SIGSTOP)
    os.waitpid(child.pid, os.WUNTRACED)
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "MAX_WAIT_PER_CPU_S", 0.01)
        with pytest.raises(WorkerError, match="did not answer in time"):
            found.encode(text)
    assert child.returncode == -signal.SIGKILL
    assert found.decode(found.encode("again")) == "again"


def test_the_process_is_charged_to_the_budget_until_it_is_closed():
    found = Tokeniser(tiny_model().files, budget := MemoryBudget())
    assert 4 << 20 < budget.used_bytes < sandbox.MAX_MEMORY_BYTES
    found.close()
    assert budget.used_bytes == 0
    with pytest.raises(HostMemoryError, match="the model's tokeniser needs"):
        Tokeniser(tiny_model().files, MemoryBudget(4 << 20))


def test_a_long_prompt_that_just_fits_is_tokenised_whole():
    text = "the assistant answers " * 5000
    expected = tuple(byte_level().encode(text).ids)
    assert Tokeniser(tiny_model().files).encode(text, len(expected)) == expected


def test_a_forked_child_tokenises_and_leaves_its_parent_able_to():
    tokeniser, messages = Tokeniser(tiny_model().files), [{"role": "user", "content": TEXT * 500}]
    expected = tokeniser.encode_chat(messages)
    with warnings.catch_warnings(action="ignore"):
        child = os.fork()
    if not child:
        threading.Timer(60, os._exit, [2]).start()
        try:
            os._exit(tokeniser.encode_chat(messages) != expected)
        finally:
            os._exit(3)
    assert os.waitpid(child, 0)[1] == 0
    assert tokeniser.encode_chat(messages) == expected
