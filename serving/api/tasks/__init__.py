"""The routes that embed, rerank and classify, in the forms of OpenAI and vLLM.

`embeddings.py`, `rerank.py` and `classify.py` have one handler each, which
`serving/api/openai/routes.py` lists. `inputs.py` has the fields that they share, `images.py` reads
a request's images, and `answers.py` writes their JSON.
"""
