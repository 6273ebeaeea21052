"""The .stcm container, and the stored form of programs."""
