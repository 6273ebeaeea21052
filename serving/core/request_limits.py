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
# Elements of BYTES tensors, in any encoding: each is a Python object.
MAX_STRINGS = 2**18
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


def check_description(size_bytes: int, remedy: str = "") -> None:
    """`size_bytes` may be what has been counted so far."""
    if size_bytes > MAX_DESCRIPTION_BYTES:
        raise TooLargeError(
            f"expected at most {MAX_DESCRIPTION_BYTES} bytes of names, shapes and parameters, "
            f"got more{remedy and '; '}{remedy}"
        )


def check_listed_values(count: int, remedy: str) -> None:
    if count > MAX_LISTED_VALUES:
        raise TooLargeError(
            f"expected at most {MAX_LISTED_VALUES} values written one by one, got {count}; {remedy}"
        )


def check_string_count(count: int) -> None:
    if count > MAX_STRINGS:
        raise TooLargeError(
            f"expected at most {MAX_STRINGS} elements of BYTES tensors, got {count}; "
            "send a smaller batch"
        )


def check_tensor_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise InputError(f"expected at most {MAX_TENSORS} tensors, got {count}")


def check_parameter_count(count: int) -> None:
    if count > MAX_PARAMETERS:
        raise InputError(f"expected at most {MAX_PARAMETERS} parameters, got {count}")
