from isostain.evaluation.tables import Table


def test_split_to_width_preserves_all_columns():
    table = Table("", ["key", *"abcde"], [["x|\n", *(letter * 9 for letter in "abcde")]])
    parts = list(table.split_to_width(40))
    assert [part.header for part in parts] == [["key", "a", "b"], ["key", "c", "d"], ["key", "e"]]
    assert str(parts[2]).splitlines()[2] == r"| x\|\n | eeeeeeeee |"
