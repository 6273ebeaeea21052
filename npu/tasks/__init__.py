"""What turns text, images and audio into tensors and back: settings, and programs for the card.

`text/`, `images/` and `audio/` have one kind of input each, and `scores.py` has what classifiers
share. None knows of a transport: `serving.tasks` runs them in the daemon.
"""
