"""Spoils multipart forms and audio files, each of which must be read or refused as bad input."""

import httpx
import numpy as np
from hypothesis import strategies as st

from npu.errors import InputError
from npu.tasks.audio import clips
from serving.api.http.multipart import read_form
from tests.support import mutations
from tests.support.audio import encoded, noise
from tests.support.mutations import spoiled

_PIECES = [b"\r\n", b"--", b"\r\n--edge", b'"', b";", b"\xff" * 4, bytes(4), b"ID3"]
_EDITS = mutations.edits(_PIECES, 60)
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
    content = st.lists(st.sampled_from(_PIECES) | st.binary(max_size=9), max_size=5).map(b"".join)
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
