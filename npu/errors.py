"""Every error that a user can cause. The message says what was wrong, where, and what to do."""


class NpuError(Exception):
    """The base of every error that a user can cause."""


class ModelError(NpuError):
    """A model cannot be found or read, is malformed, or uses something unsupported."""


class InputError(NpuError):
    """The caller's arguments or tensors do not suit the model."""


class ProgramError(NpuError):
    """The verifier refused a program."""


class DeviceError(NpuError):
    """No card is available, or a card cannot do the work."""


class DeviceMemoryError(DeviceError):
    """A cluster's DDR cannot hold what was asked of it."""
