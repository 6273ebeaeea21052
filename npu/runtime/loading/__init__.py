"""Opens a model as a compiled model (`models`), with its `checksum` and INT8 `calibration`."""
