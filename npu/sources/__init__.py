"""Where models come from: files, folders, the Hugging Face Hub, HTTPS and S3.

`resolve` turns any source into a `bundle` of local files, through `hub_folder` (with the Hub's
client in `hub`) or `downloads`, if the allow-list in `policy` permits it. `transfers` limits and
resumes downloads. `addresses` parses sources and hides their secrets.

A local file is read piece by piece, as a `source_file`. `outline` parses an ONNX file without its
weights. `external_data` opens the files that it keeps beside it, and `bundle_files` all others,
with the checks in `paths` (no escape from the model's folder) and `lfs` (no Git LFS pointers).
"""
