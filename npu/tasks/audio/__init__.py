"""Audio, from a file's bytes to Whisper's input.

`clips.py` decodes a file on the host, once `containers.py` has checked that it is whole. The rest
is done on the card: `resampling.py` mixes down and resamples, and `log_mel.py` makes a spectrogram.
`whisper/` transcribes that.
"""
