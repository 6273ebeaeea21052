"""Recognises a WAV, FLAC or MP3 file, and checks what libsndfile does not: that it is whole.

libsndfile also stops at the length that a header gives or that it estimates. So a file that was
streamed, and has no length, is given one here.
"""

import re
import struct

from npu.errors import InputError

_ADVICE = "convert it to WAV, FLAC or MP3, as `ffmpeg -i FILE -ac 1 -ar 16000 speech.flac` does"
_OTHER_FORMATS = {
    rb"....ftyp": "MP4 or M4A",
    rb"\x1aE\xdf\xa3": "WebM or Matroska",
    rb"OggS": "Ogg",
    rb"FORM": "AIFF",
    rb"#!AMR": "AMR",
    rb"\xff[\xf0\xf1\xf8\xf9]": "AAC",
}
_MAX_CHUNKS = 1024  # Before the samples: a WAV file's chunks, or ID3 tags.
# Programs that write to a pipe give a length of about 2 or 4 GiB, or else of zero.
_STREAMED_BYTES = 0x7FFF_0000
# Another chunk, a tag, or only padding.
_AFTER_SAMPLES = re.compile(rb".?(?:[ -~]{4}|ID3|TAG|\0*\Z)", re.DOTALL)

_ID3 = re.compile(rb"ID3..(.)([\0-\x7f]{4})", re.DOTALL)
_ZEROS = re.compile(rb"\0*")
_ID3V1_BYTES = 128
_LAST_TAGS = (b"APETAGEX", b"LYRICSBEGIN")
_MPEG1_KBPS = (0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 0)
_MPEG2_KBPS = (0, 8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160, 0)
_MPEG1_RATES = (44_100, 48_000, 32_000, 0)
_MPEG1, _RATE_DIVISORS = 3, {3: 1, 2: 2, 0: 4}  # By the header's version.
_HAS_FRAME_COUNT = 1


def damaged(problem: str) -> InputError:
    return InputError(f"the audio file is damaged: {problem}")


def whole_file(data: bytes) -> bytes:
    """What to give libsndfile."""
    if not data:
        raise InputError("the audio file has no bytes")
    if data[:4] == b"RIFF" and data[8:12] == b"WAVE":
        return _wav(data)
    start = 0
    for _ in range(_MAX_CHUNKS):
        start = _after_tag(data, start)
    if data.startswith(b"fLaC", start):
        has_last_tag = data[-_ID3V1_BYTES:].startswith(b"TAG")
        return data[start : -_ID3V1_BYTES if has_last_tag else None]
    if _frame_bytes(data[start : start + 4]):
        return _mp3(data, start)
    known = (name for magic, name in _OTHER_FORMATS.items() if re.match(magic, data, re.DOTALL))
    raise InputError(f"the audio file is {next(known, 'of an unknown format')}; {_ADVICE}")


def without_flac_length(data: bytes) -> bytes:
    """So that a FLAC file is read to its end. Any other stays as it is."""
    is_flac = data.startswith(b"fLaC")
    return data[:21] + bytes([data[21] & 0xF0, 0, 0, 0, 0]) + data[26:] if is_flac else data


def _wav(data: bytes) -> bytes:
    position = 12
    for _ in range(_MAX_CHUNKS):
        if position + 8 > len(data):
            break
        name, size = struct.unpack_from("<4sI", data, position)
        position += 8
        if name == b"data":
            left = len(data) - position
            has_later_chunks = position < int.from_bytes(data[4:8], "little") + 8 <= len(data)
            if size >= _STREAMED_BYTES or not (size or has_later_chunks):
                return data[: position - 4] + struct.pack("<I", left) + data[position:]
            if size > left:
                raise damaged(f"it is truncated, with {left} of {size} bytes of samples")
            if not _AFTER_SAMPLES.match(data, position + size):
                raise damaged("it has more samples than its header says")
            return data
        position += size + size % 2
    raise damaged("its header is incomplete")


def _after_tag(data: bytes, position: int) -> int:
    """Past an ID3v2 tag, if one starts there, and any padding."""
    if tag := _ID3.match(data, position):
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[2])))
        position = tag.end() + size + (10 if tag[1][0] & 0x10 else 0)
        if padding := _ZEROS.match(data, position):
            return max(position, padding.end())
    return position


def _frame_bytes(header: bytes) -> int:
    """The size of the frame of MPEG audio layer III that has this header, or else zero."""
    if len(header) < 4 or header[0] != 0xFF or header[1] & 0xE6 != 0xE2:
        return 0
    version, rate = header[1] >> 3 & 3, _MPEG1_RATES[header[2] >> 2 & 3]
    kbps = (_MPEG1_KBPS if version == _MPEG1 else _MPEG2_KBPS)[header[2] >> 4]
    if not (kbps and rate and version in _RATE_DIVISORS):
        return 0
    samples = 1152 if version == _MPEG1 else 576
    return 125 * samples * kbps * _RATE_DIVISORS[version] // rate + (header[2] >> 1 & 1)


def _mp3(data: bytes, start: int) -> bytes:
    """Its frames alone, after a Xing frame that counts them all, even if files were joined."""
    header = data[start : start + 4]
    frames, count = _frames(data, start)
    is_mono = header[3] >> 6 == 3
    side_bytes = (17 if is_mono else 32) if header[1] >> 3 & 3 == _MPEG1 else (9 if is_mono else 17)
    at = 4 + side_bytes
    tag, flags, declared = struct.unpack(">4sII", frames[at : at + 12].ljust(12, b"\0"))
    if tag in (b"Xing", b"Info"):
        count -= 1
        if flags & _HAS_FRAME_COUNT and declared > count + 1:  # Some encoders count this one.
            raise damaged(f"it is truncated, with {count} of {declared} frames")
        if flags & _HAS_FRAME_COUNT:
            struct.pack_into(">I", frames, at + 8, count)
            return bytes(frames)
        del frames[: _frame_bytes(header)]
    header = bytes([0xFF, header[1] | 1, header[2] & 0x0C | 0x90, header[3]])
    xing = header + bytes(side_bytes) + struct.pack(">4sII", b"Xing", _HAS_FRAME_COUNT, count)
    return xing.ljust(_frame_bytes(header), b"\0") + frames


def _frames(data: bytes, position: int) -> tuple[bytearray, int]:
    frames, count, kind = bytearray(), 0, _kind(data[position : position + 4])
    while position < len(data):
        if size := _frame_bytes(header := data[position : position + 4]):
            if _kind(header) != kind:
                raise InputError(f"the audio file changes its sample rate or channels; {_ADVICE}")
            frames += data[position : position + size]
            position, count = position + size, count + 1
        elif header.startswith(b"TAG"):
            position += _ID3V1_BYTES
        elif (following := _after_tag(data, position)) > position:
            position = following
        elif data.startswith(_LAST_TAGS, position) or _ZEROS.fullmatch(data, position):
            break
        else:
            raise damaged(f"expected an MP3 frame at byte {position}")
    if position > len(data):
        raise damaged("it is truncated")
    return frames, count


def _kind(header: bytes) -> tuple[int, int, bool]:
    """The version, the sample rate's number, and whether it is mono."""
    return header[1] & 0x18, header[2] & 0x0C, header[3] >> 6 == 3
