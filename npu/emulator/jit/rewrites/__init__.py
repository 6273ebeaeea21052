"""Rewrites of a verified program that no result can show."""
