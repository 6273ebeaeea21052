"""The routes of the text tasks, in the forms of OpenAI and vLLM.

`embeddings.py`, `rerank.py` and `classify.py` have one handler each. `inputs.py` has the fields
that they share, and `answers.py` writes their JSON. `serving/api/openai/routes.py` lists them.
"""
