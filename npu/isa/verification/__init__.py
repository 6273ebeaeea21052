"""Proves a program safe before it is launched.

`verifier` is the entry point, and checks types and bounds. `races` proves freedom from data races,
and `initialisation` definite initialisation, with the help of `byte_sets`.
"""
