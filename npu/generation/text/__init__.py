"""Between text and tokens.

`model_files.py` reads a model's settings. `chat_template.py` makes a prompt of messages, in the
process of `template_worker.py`. `token_bytes.py` and `detokeniser.py` make text of tokens.
"""
