"""The documented operators are the implemented ones, and those are all that ONNX defines."""

import onnx

from tests import operator_table


def test_page_is_current():
    assert operator_table.PAGE.read_text() == operator_table.page(), "run `python -m tests.operator_table`"


def test_every_operator_of_onnx_is_there():
    placements = operator_table.placements()
    assert [each.name for each in onnx.defs.get_all_schemas() if each.name not in placements[each.domain]] == []
