"""The profiler: what a run would do on the card, beside what it did on the host.

There are two clocks. Cycles are always the card's, and modelled. Nanoseconds are always the host's,
and measured. `profile` is the entry point: `recording/` makes a `record`, which `views/` show.
`steps` makes up the inputs of a language model.
"""
