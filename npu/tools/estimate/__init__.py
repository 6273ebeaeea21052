"""`stc estimate`: what a model would do on the card, by the timing model. Nothing is run.

`command` reads the options. `runs` lowers and times the programs, scheduled for the card alone.
`figures` sums them up, `generation` does both for a language model, and `output` prints the result.
"""
