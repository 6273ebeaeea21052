"""Tasks: what a model does with text, images or audio, beside its raw tensors.

`kinds.py` has the table that recognises a task from a model's files, and loads it. `task.py` has
what every task is given, and what it gives the daemon.

`text.py` has the text tasks, whose texts go through `tokenising.py`. `images.py` has image
classification, and `transcription.py` has Whisper, on top of `audio.py`.
"""
