"""Spoiled JSON requests, and the words for how far each came."""

import json

from hypothesis import strategies as st

from tests.fuzz.inference_requests import changed_bytes, changed_tree, changes
from tests.support.serving.text import post

DEPTHS = {"answered", "answered, though changed", "refused"}


def spoiled(trees):
    return trees.flatmap(lambda tree: st.tuples(st.just(tree), changes(str(tree))))


def as_body(tree, tree_changes, byte_changes):
    return changed_bytes(json.dumps(changed_tree(tree, tree_changes)).encode(), byte_changes)


def refusal(message, changed):
    assert changed, f"a right request was refused: {message}"
    assert message
    assert "internal error" not in message
    return "refused"


def answered(changed):
    return "answered, though changed" if changed else "answered"


def openai_case(daemon, path, check):
    """`check(request, answer)` is for a request that is not refused."""

    def case(value):
        tree, each_kind = value
        status, answer = post(daemon, path, body := as_body(tree, *each_kind))
        if status != 200:
            assert status in (400, 404), answer
            return refusal(answer["error"]["message"], any(each_kind))
        request = {key: x for key, x in json.loads(body).items() if x is not None}
        assert request.keys() <= tree.keys()
        check(request, answer)
        return answered(any(each_kind))

    return case
