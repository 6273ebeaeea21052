"""Checks of a text that need no tokeniser."""

from npu.errors import PromptTooLongError

# A text with more characters than this for each token of the context is refused unread.
MAX_CHARACTERS_PER_TOKEN = 64


def check_characters(count: int, context_length: int | None) -> None:
    if context_length is not None and count > context_length * MAX_CHARACTERS_PER_TOKEN:
        raise too_long(context_length)


def too_long(context_length: int) -> PromptTooLongError:
    return PromptTooLongError(
        f"the prompt is longer than the maximum context length of {context_length} tokens; "
        "shorten it"
    )


def unicode_problem(text: str) -> str | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return f"is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):X}"
    return None
