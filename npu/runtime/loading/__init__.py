"""Opens a model as a compiled model (`models`), from `onnx_files` or `stcm_files`.

`selection` picks the files of a folder or repository, and `language_models` opens those of one.
`task_files` reads the settings beside an ONNX file.
`checksum` opens one under its sha256, and `calibration` runs the samples for INT8.
"""
