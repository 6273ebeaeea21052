"""Between text and tokens.

A model's tokeniser and chat template are untrusted programs, so `sandbox.py` keeps them in a
process with limits. There, `worker.py` answers it with `encoder.py`, `token_bytes.py` and
`chat_template.py`. `detokeniser.py` makes text of tokens' bytes, outside it.
"""
