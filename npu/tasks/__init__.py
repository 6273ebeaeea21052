"""What turns text, images and audio into tensors and back: settings, and programs for the card."""
