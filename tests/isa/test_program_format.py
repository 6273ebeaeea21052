import json
from dataclasses import replace

import pytest

from npu.errors import ModelError
from npu.isa.instructions import Scatter
from npu.isa.program import Literal, Phase
from npu.isa.schedule import Group
from npu.isa.storage import program_format
from tests.isa.test_verifier import GATHER, MATMUL, VECTOR
from tests.support.programs import on_npcs, program


def test_every_kind_of_instruction_comes_back_as_it_was():
    scatter = Scatter(GATHER.table, GATHER.indices, GATHER.target, None)
    lists = [VECTOR, MATMUL, replace(VECTOR, origin="other")], [], [MATMUL]
    first = program(on_npcs(*lists), Phase(dma_in=(GATHER,), dma_out=(scatter,), group=1), Phase())
    programs = (
        replace(first, literals=(Literal(8, b"\xff\0"),), groups=(Group(()),) * 2),
        program(),
    )
    assert program_format.decode(program_format.encode(programs)) == programs


@pytest.mark.parametrize("lists", [[[], [], [1]], [[], [], [-1]], [[]]])
def test_lists_that_name_no_instruction_or_are_missing_are_refused(lists):
    document = json.loads(program_format.encode([program(on_npcs([MATMUL]))]))
    document[0]["phases"][0]["lists"] = lists
    with pytest.raises(ModelError, match="a program is malformed"):
        program_format.decode(json.dumps(document).encode())
