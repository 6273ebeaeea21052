"""The audio routes of a real daemon with a tiny Whisper, through the stock clients."""

import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from npu.hardware.state.node import create_cards
from npu.tasks.audio.whisper.transcription import Decoded, Segment
from serving.api.openai.transcripts import FORMATS
from serving.tasks.transcription import Transcript
from tests.support import audio
from tests.support.audio import encoded, noise, write_whisper
from tests.support.daemons import wait_until
from tests.support.manuals import code_blocks
from tests.support.serving import models
from tests.support.serving.peers import Listing, as_peer, serve_peer
from tests.support.serving.text import openai_client, posted
from tests.support.small_ddr import kill, reserved_bytes, usages

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # As the SDK marks translations.

SHORT, LONG = encoded(noise(1.5)), encoded(noise(7))
PATH = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    create_cards((made := tmp_path_factory.mktemp("audio")) / "cards", 1)
    return made


@pytest.fixture(scope="module")
def back(folder):
    sources = [write_whisper(folder / "tiny"), *models.save(folder, models.lookup())]
    sources.append(write_whisper(folder / "english", merged=False, is_multilingual=False))
    arguments = (Listing(folder / "peers.json"), *sources, "--threads=1", "--idle-timeout=0")
    with serve_peer(*arguments, STC_STATE_DIR=str(folder / "cards")) as daemon:
        compilations = daemon.metric("stc_serving_compilations_total", model="tiny")
        yield daemon
        assert daemon.metric("stc_serving_compilations_total", model="tiny") == compilations > 0
        assert daemon.metric("stc_serving_requests_total", outcome="internal_error") == 0


@pytest.fixture(scope="module")
def ask(back):
    with openai_client(back) as client:
        yield lambda file, model="tiny", **options: client.audio.transcriptions.create(
            model=model, file=("clip", file), **options
        )


def ddr_bytes(folder):
    return reserved_bytes(folder / "cards")


def instructions(folder, number):
    return usages(folder / "cards")[number].counters.instructions


def test_every_format_has_the_same_text(back, ask):
    before = back.metric("stc_serving_audio_seconds_total", model="tiny")
    verbose = ask(LONG, response_format="verbose_json", timestamp_granularities=["segment"])
    type(verbose).model_validate(verbose.model_dump())
    assert (verbose.duration, verbose.usage.seconds) == (7, 7)
    assert verbose.language in ("english", "french")
    assert verbose.segments[-1].seek >= 500
    assert ask(LONG).text == verbose.text != ""
    assert ask(LONG, response_format="text") == f"{verbose.text}\n"
    for form, point in (("srt", ","), ("vtt", ".")):
        found = re.findall(r"00:00:(\S+) --> 00:00:(\S+)\n", ask(LONG, response_format=form))
        times = [
            [f"{x:06.3f}".replace(".", point) for x in (s.start, s.end)] for s in verbose.segments
        ]
        assert list(map(list, found)) == times
    assert back.metric("stc_serving_audio_seconds_total", model="tiny") == before + 5 * 7


def test_speech_cannot_break_out_of_a_cue():
    segment = Segment([1], 3661.5, 3662, 0, Decoded([1], 0, 0, 0, False))
    arguments = (Transcript([segment], "en", 4000), lambda _: " a\n\n--> <b>", "transcribe")
    assert FORMATS["srt"].write(*arguments) == b"1\n01:01:01,500 --> 01:01:02,000\na -- > <b>\n\n"
    assert FORMATS["vtt"].write(*arguments) == (
        b"WEBVTT\n\n01:01:01.500 --> 01:01:02.000\na -- &gt; &lt;b&gt;\n\n"
    )


def test_each_parameter_is_honoured(back, ask):
    english = ask(SHORT, language="en").text
    assert ask(SHORT, language="EN-gb", prompt="", temperature=0, stream=False).text == english
    assert ask(SHORT, language="fr").text != english
    assert ask(SHORT, language="en", prompt="Hello").text != english
    assert ask(SHORT, prompt="\ufeffe\u0301\xa0a\r\nb\n").text == ask(SHORT, prompt="é a b").text
    assert len({ask(LONG, temperature=1).text for _ in range(3)}) > 1
    with openai_client(back) as client:
        translated = client.audio.translations.create(model="tiny", file=("clip", SHORT))
    assert translated.text != ask(SHORT).text
    assert ask(SHORT, "english", response_format="verbose_json").language == "english"


def test_no_rate_or_length_compiles_a_program(ask):
    for rate, channels, seconds in [
        (44_101, 2, 2.001),
        (1000, 1, 0.02),
        (96_000, 8, 1),
        (8000, 1, 9),
    ]:
        assert ask(encoded(noise(seconds, rate, channels), rate, "FLAC")).usage.seconds >= seconds


@pytest.mark.parametrize("samples", [0, 1, 100_000])
def test_silence_has_no_text(ask, samples):
    answer = ask(encoded(np.zeros(samples)), response_format="verbose_json")
    assert (answer.text, answer.segments, answer.duration) == ("", [], samples / 16_000)


def test_the_encoder_takes_tensors_too(back):
    features = np.zeros((1, audio.BANDS, 2 * audio.POSITIONS), np.float32)
    (hidden,) = back.infer("tiny", {"input_features": features}).values()
    assert hidden.shape == (1, audio.POSITIONS, audio.WIDTH)


@pytest.mark.parametrize(
    ("options", "param", "message"),
    [
        ({"language": "de"}, "language", 'expected en, fr, got "de"'),
        ({"language": "fr", "model": "english"}, "language", "expected en, got"),
        ({"temperature": 1.5}, "temperature", "<= 1"),
        ({"temperature": float("nan")}, "temperature", "expected"),
        ({"response_format": "diarized_json"}, "response_format", "diarized_json"),
        ({"timestamp_granularities": ["segment", "word"]}, "timestamp_granularities", "segment"),
        ({"stream": True}, "stream", "not supported"),
        ({"include": ["logprobs"]}, "include", "not supported"),
        ({"chunking_strategy": "auto"}, "chunking_strategy", "not supported"),
        ({"prompt": "x" * 15}, "prompt", "at most 15 tokens, got 16"),
        ({"prompt": "<|fr|>"}, "prompt", "special tokens"),
    ],
)
def test_a_parameter_that_is_not_honoured_is_refused(ask, options, param, message):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        ask(SHORT, **options)
    assert caught.value.param == param


def test_a_model_that_cannot_do_it_says_why(back, ask):
    with pytest.raises(openai.BadRequestError, match="cannot transcribe audio"):
        ask(SHORT, "lookup")
    with openai_client(back) as client, pytest.raises(openai.BadRequestError, match="multilingual"):
        client.audio.translations.create(model="english", file=("clip", SHORT))


def test_bad_clips_are_refused_and_harm_no_other(ask):
    flac = encoded(noise(1), kind="FLAC")
    bad = [b"", LONG[:-100], flac[:9000], flac[:22] + b"\xff" * 4 + flac[26:], b"....ftypM4A "]
    good = [encoded(noise(3, seed=seed)) for seed in range(20)]
    expected = [ask(each).text for each in good]
    with ThreadPoolExecutor(25) as threads:
        answers = [threads.submit(ask, each) for each in (*good[:9], *bad, *good[9:])]
    errors = [each.exception() for each in answers[9:14]]
    assert [(x.status_code, x.param) for x in errors] == [(400, "file")] * 5
    assert [each.result().text for each in answers[:9] + answers[14:]] == expected


def test_a_long_clip_gives_others_their_turns_and_stops_when_its_caller_leaves(folder, back, ask):
    file = encoded(noise(3600, 1000), 1000)
    request = httpx.Request("POST", PATH, data={"model": "tiny"}, files={"file": file})
    counted = lambda outcome: back.metric("stc_serving_requests_total", outcome=outcome)  # noqa: E731
    answered, cancelled, idle = counted("ok"), counted("cancelled"), sum(ddr_bytes(folder))
    waveform_bytes = 4 * 3600 * 16_000
    with posted(back, PATH, request.read(), **{"Content-Type": request.headers["Content-Type"]}):
        wait_until(lambda: sum(ddr_bytes(folder)) >= idle + waveform_bytes // 2)
        assert ask(SHORT).text
    wait_until(lambda: counted("cancelled") == cancelled + 1)
    wait_until(lambda: sum(ddr_bytes(folder)) < idle + waveform_bytes // 32)
    assert counted("ok") == answered + 1


def test_the_manuals_client_prints_text(tmp_path, back, ask, capsys, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hello.wav").write_bytes(SHORT)
    ((_, code),) = code_blocks("tasks/audio.md")
    exec(code.replace("127.0.0.1:8000", back.http_address).replace("whisper-tiny", "tiny"), {})
    assert capsys.readouterr().out == f"{ask(SHORT).text}\n"


def test_a_form_is_forwarded_to_the_peer_that_has_the_model(tmp_path, folder, back, ask):
    (listing := Listing(tmp_path / "peers.json")).declare(["tiny"], [as_peer(back)])
    with serve_peer(listing, STC_STATE_DIR=str(folder / "cards")) as front:
        with openai_client(front) as client:
            options = {"model": "tiny", "file": ("clip", LONG), "response_format": "vtt"}
            assert client.audio.transcriptions.create(**options) == ask(LONG, response_format="vtt")
        assert front.metric("stc_serving_forwarded_requests_total", outcome="ok") == 1


def test_a_clip_outlives_its_npc_cluster(folder, back, ask):
    file = encoded(noise(100, 1000), 1000)
    expected, idle = ask(file, response_format="verbose_json"), ddr_bytes(folder)[0]
    elsewhere = instructions(folder, 1)
    with ThreadPoolExecutor(1) as thread:
        answer = thread.submit(ask, file, response_format="verbose_json")
        wait_until(lambda: ddr_bytes(folder)[0] > idle)
        kill(folder / "cards", 0)
    assert answer.result() == expected
    assert instructions(folder, 1) > elsewhere
