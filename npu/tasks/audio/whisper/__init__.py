"""Speech to text with Whisper, as transformers' `generate` does it.

`settings.py` reads the model's files, and `model.py` runs its graphs on the card.
`transcription.py` slides a window over a clip: `tokens.py` picks each window's tokens, and
`segments.py` cuts those at their timestamps.
"""
