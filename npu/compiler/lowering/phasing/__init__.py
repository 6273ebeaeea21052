"""Orders tiles into phases: software pipelining, DMA staging and the prefetch of weights.

`waves` is the entry point: it tiles each of the `tasks` and orders the tiles with `pipeline`.
`phases` then inserts barriers, and stages DDR traffic in LLB, where `prefetch` keeps the weights.
"""
