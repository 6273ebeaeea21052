"""One file for each `model_type`. Mistral and the Qwens are variants of `llama.py`'s decoder."""
