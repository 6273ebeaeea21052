"""When to stop: `breakpoint`, and `nans`, which finds where a NaN arises by `taint` tracking."""
