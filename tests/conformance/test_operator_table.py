from scripts.operator_table import PAGE, current_page


def test_the_table_of_operators_is_current():
    assert "`Conv`" in current_page()
    assert PAGE.read_text() == current_page(), "run `make operators`"
