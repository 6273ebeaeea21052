"""Orders tiles into phases: software pipelining, DMA staging and the prefetch of weights."""
