"""OpenAI's API, on the HTTP port.

`routes.py` is the table of routes, with the form of errors. `models.py`, `completions.py` and
`chat.py` each translate one kind of request. The last two share the fields in `options.py`, and
`answer.py`, which streams or collects their choices.

`audio.py` takes a file to transcribe, and `transcripts.py` writes the answer in each format.
"""
