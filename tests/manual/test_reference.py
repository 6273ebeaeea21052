"""The generated pages of docs/reference/ against the code."""

import pytest

from scripts.reference import PAGES, operators, values


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_a_generated_page_is_current(path):
    assert path.read_text() == PAGES[path](), "run `make docs`"


def test_the_table_of_operators_is_filled_in():
    assert "`Conv`" in operators.page()


def test_a_chart_value_with_no_comment_is_an_error(tmp_path, monkeypatch):
    (file := tmp_path / "values.yaml").write_text("image:\n  # The tag.\n  tag: a\n  labels: {}\n")
    monkeypatch.setattr(values, "_VALUES", file)
    with pytest.raises(ValueError, match=r"describe image\.labels in a comment"):
        values.page()
