"""Where models come from: files, the Hugging Face Hub, HTTPS and S3.

`resolve` turns any source into a local file, through `hub` or `downloads`, if the allow-list in
`policy` permits it. `addresses` parses sources and hides their secrets. `external_data` reads the
weights that an ONNX file keeps beside it, with the checks in `paths` (no escape from the model's
folder) and `lfs` (no Git LFS pointers).
"""
