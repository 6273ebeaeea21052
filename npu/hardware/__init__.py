"""The emulated cards of a node. It imports no NumPy, so the device plugin starts quickly.

`spec` describes a kind of card, with `spec_ranges` and `spec_file` for a user's own, and `ids`
numbers the NPC clusters. On them stand `state/` (the shared files), `faults/`, and then `access/`
for processes that use a card and `telemetry` for those that only watch.
"""
