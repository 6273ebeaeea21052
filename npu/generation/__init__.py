"""Text generation. `requests.py` has what callers exchange with the engine."""
