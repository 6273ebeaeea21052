"""What one request may hold, on any transport.

A parser turns two bytes of `0,` or of an empty message into an object of many times that size, so
a limit on a request's bytes alone would bound neither memory nor time.
"""

from dataclasses import dataclass

from npu.errors import InputError
from npu.hardware.spec import MIB
from serving.errors import TooLargeError

# All of a request but its tensors' elements: names, shapes, parameters.
MAX_DESCRIPTION_BYTES = MIB
# Elements that are written one by one, in JSON or in gRPC's typed contents.
MAX_LISTED_VALUES = 2**24
MAX_TENSORS = 4096
MAX_PARAMETERS = 128


@dataclass(frozen=True)
class SizeLimit:
    """The largest body or message of one kind of call, and what a caller over it should know."""

    max_bytes: int
    advice: str

    def error(self, received: int | str) -> TooLargeError:
        message = f"expected at most {self.max_bytes} bytes, got {received}; {self.advice}"
        return TooLargeError(message)


def check_description(size_bytes: int) -> None:
    """`size_bytes` may be what has been counted so far."""
    if size_bytes > MAX_DESCRIPTION_BYTES:
        raise TooLargeError(
            f"expected at most {MAX_DESCRIPTION_BYTES} bytes of names, shapes and parameters, "
            "got more"
        )


def check_listed_values(count: int, remedy: str) -> None:
    if count > MAX_LISTED_VALUES:
        raise TooLargeError(
            f"expected at most {MAX_LISTED_VALUES} values written one by one, got {count}; {remedy}"
        )


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise InputError(f"expected at most {MAX_TENSORS} tensors, got {count}")


def check_parameter_count(count: int) -> None:
    if count > MAX_PARAMETERS:
        raise InputError(f"expected at most {MAX_PARAMETERS} parameters, got {count}")
