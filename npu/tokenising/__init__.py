"""Between text and tokens.

`tokeniser.py` is for models that generate text, and `batches.py` for those that only read it.

A model's tokeniser and chat template are untrusted programs, so `sandbox.py` keeps them in a
process with limits. There, `worker.py` answers it with `encoder.py`, `token_bytes.py`,
`chat_template.py` and `markup.py`. `detokeniser.py` makes text of tokens' bytes, outside it.

`model_files.py` reads a model's JSON, and `checks.py` refuses a text before it is tokenised.
`families.py` applies the settings of an encoder's tokeniser.
"""
