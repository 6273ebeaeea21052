"""Text generation: the engine that turns a decoder's steps into streams of text.

`requests.py` has what callers exchange with the engine, and `npu.tokenising` makes prompts.
`core.py` is the engine, with no threads or transport. It batches sequences with `scheduling/`,
chooses their tokens with `sampler.py` and `settings.py`, and makes text of those.
`generator.py` is `npu.TextGenerator`, for which `driver.py` runs the core on threads.
"""
