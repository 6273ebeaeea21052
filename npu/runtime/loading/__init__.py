"""Opens a model, and the files that come with it, as a compiled model."""
