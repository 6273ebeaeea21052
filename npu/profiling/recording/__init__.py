"""Makes a profile's record.

`recorder` times runs, `modelled` sums each program's simulated timeline, and `assembly` joins the
two clocks in one record.
"""
