"""Text tasks: embedding, reranking and classification.

`encoder.py` runs a model on the tokens of many texts, with no padding, and `packing.py` decides
which of them can share a run. `head.py` builds the graph that pools its output into one row for
each text. `settings.py` and `modules.py` read from the model's files how that is done.
`masked_pooling.py` pools a padded batch instead, for an ensemble.
"""
