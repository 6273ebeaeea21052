"""Rewrites that need lengths, or bounds on them."""
