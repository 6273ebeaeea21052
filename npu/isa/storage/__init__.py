"""Stored programs: `stcm` is the container file, and `program_format` one of its sections."""
