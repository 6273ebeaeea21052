"""Where models come from: files, folders, the Hugging Face Hub, HTTPS and S3.

`resolve` turns any source into a `bundle` of local files, through `hub_folder` (with the Hub's
client in `hub`) or `downloads`, if the allow-list in `policy` permits it. `transfers` limits and
resumes downloads. `addresses` parses sources and hides their secrets.

`local/` reads the files, once they are on this machine.
"""
