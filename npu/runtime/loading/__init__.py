"""Opens a model as a compiled model (`models`), from `onnx_files` or `stcm_files`.

`checksum` opens one under its sha256, and `calibration` runs the samples for INT8.
"""
