"""Spoils multipart forms and audio files, each of which must be read or refused as bad input."""

import httpx
import numpy as np
from hypothesis import strategies as st

from npu.errors import InputError
from npu.tasks.audio import clips
from serving.api.http.multipart import read_form
from tests.support.audio import encoded, noise

_PIECES = st.sampled_from(
    [b"\r\n", b"--", b"\r\n--edge", b'"', b";", b"\xff" * 4, bytes(4), b"ID3"]
)
# Each replaces some bytes: in the header, or at a fraction of the length.
_EDITS = st.lists(
    st.tuples(
        st.integers(0, 60) | st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4) | _PIECES
    ),
    max_size=3,
)
_FILES = [
    encoded(noise(0.2, 22_050, channels), 22_050, kind, subtype=subtype)
    for channels in (1, 2)
    for kind, subtype in [
        *(("WAV", each) for each in ("PCM_16", "FLOAT", "IMA_ADPCM", "MS_ADPCM", "ULAW")),
        ("WAVEX", "PCM_24"),
        ("FLAC", "PCM_16"),
        ("MP3", "MPEG_LAYER_III"),
    ]
]


def spoiled(data, edits):
    for place, length, new in edits:
        start = place if isinstance(place, int) else int(place * len(data))
        data = data[:start] + new + data[start + (len(new) if length > 1 else length) :]
    return data


def test_forms(fuzz):
    def case(values):
        fields, content, edits = values
        headers = {"Content-Type": (kind := "multipart/form-data; boundary=edge")}
        body = httpx.Request("POST", "/", data=fields, files={"f": content}, headers=headers).read()
        expected = [*((name, text.encode()) for name, text in fields.items()), ("f", content)]
        if body.count(b"--edge") == len(expected) + 1:
            assert [(x.name, x.data) for x in read_form(kind, body)] == expected
        try:
            parts = read_form(kind, body := spoiled(body, edits))
        except InputError:
            return "refused"
        assert all(bytes(each.data) + b"\r\n--edge" in body for each in parts)
        return "read"

    fields = st.dictionaries(st.text("ab[] é;=", min_size=1), st.text(max_size=9), max_size=3)
    content = st.lists(_PIECES | st.binary(max_size=9), max_size=5).map(b"".join)
    assert set(fuzz(case, st.tuples(fields, content, _EDITS), quick=300)) == {"read", "refused"}


def test_audio_files(fuzz):
    def case(values):
        reserved = []
        try:
            clip = clips.decode_clip(spoiled(*values), lambda size, _: reserved.append(size))
        except InputError:
            return "refused"
        assert clip.samples.nbytes == reserved[-1] <= 4 * clips.MAX_SAMPLES
        assert clip.duration_s <= clips.MAX_CLIP_S
        assert np.isfinite(clip.samples).all()
        return "decoded"

    reached = fuzz(case, st.tuples(st.sampled_from(_FILES), _EDITS), quick=400)
    assert set(reached) == {"decoded", "refused"}
