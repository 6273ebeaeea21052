"""Proves a program safe before it runs: bounds, freedom from races, definite initialisation."""
