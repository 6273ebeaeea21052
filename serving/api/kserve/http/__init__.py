"""The Open Inference Protocol on HTTP.

`routes.py` is the table of what each route does. `codec.py` converts inference bodies, with
`messages.py` for their JSON and `json_data.py` for the elements of a tensor. `generate.py` has the
routes of language models.
"""
