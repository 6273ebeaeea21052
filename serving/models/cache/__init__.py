"""The compile cache's files, which several daemons may use at once and which outlive them.

A load downloads and compiles in a folder from `scratch.py`. `folder.py` then takes the result into
the cache, within its size limit. `records.py` remembers which entry each remote source last gave,
for when that source is down. `pins.py` tells files in use from those that a dead process left.
"""
