"""Reads a model's local files, which are not trusted.

A file is read piece by piece, as a `source_file`. `outline` parses an ONNX file without its
weights. `external_data` opens the files that it keeps beside it, and `bundle_files` all others,
with the checks in `paths` (no escape from the model's folder) and `lfs` (no Git LFS pointers).
"""
