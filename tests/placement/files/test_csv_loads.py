import pytest

from quadroute.placement.files import read_loads
from quadroute.runtime.errors import InputError


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (path := tmp_path / "loads.csv").write_bytes(text.encode(encoding))
        return read_loads([path]).sources[0]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "5,0,7\n1,8,3\n",
        "\ufeff5;0;7;\r\n\r\n1;8;3;\r\n;;\r\n",
        "# from savetxt\n5.0e+00\t0.0e+00\t7.0e+00\n1.0e+00\t8.0e+00\t3.0e+00",
        "# layer,e0,e1,e2\n0,5,0,7\n1,1,8,3\n",
        "e0,e1,e2,remark\n5,0,7,checked\n1,8,3,\n",
        "0,1,2\n5,0,7\n1,8,3\n",
        ",0,1,2\n0,5,0,7\n1,1,8,3\n",
        'Expert loads,,,\n\n"Layer", expert 2, expert 0, expert 1\n1, 3, 1, 8\n0, 7, 5, 0\n',
        "layer_id,expert_id,count\n0,0,5\n0,2,7\n1,0,1\n1,1,8\n1,2,3\n",
    ],
    ids=[
        "bare",
        "spreadsheet",
        "numpy",
        "numpy header",
        "remarks",
        "frame",
        "frame with index",
        "titled",
        "a row a count",
    ],
)
def test_each_layout_gives_the_same_loads(read, text):
    source = read(text)
    assert (source.kind, source.layers, source.loads.tolist()) == ("sum", [0, 1], [[[5, 0, 7], [1, 8, 3]]])


def test_steps_and_layers_keep_their_numbers_order(read):
    source = read("step,layer,e0,e1\n10,4,1,2\n9,4,3,4\n10,2,5,6\n9,2,7,8\n")
    assert (source.kind, source.layers) == ("step", [2, 4])
    assert source.loads.tolist() == [[[7, 8], [3, 4]], [[5, 6], [1, 2]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('5,"1,200",7\n1,8,3\n', "line 1, column 2: '1,200' is not a plain number"),
        ("5;1.200;7\n1;8;3\n", "line 1: 1.200 is ambiguous"),
        ("#VALUE!,0,7\n1,8,3\n", "line 1, column 1"),
        ("5,0,7\n1,,3\n", "line 2, column 2"),
        ("5,0,7\n1,8\n", "line 2: 2 cells, but the first row has 3"),
        ("layer,e0,e1,total\n0,1,2,3\n", "cannot place the column 'total'"),
        ("layer,e0,e2\n0,1,2\n", "a column for each expert"),
        ("layer,e0,e1\n0,1,2\n0,3,4\n", "more than one row for layer 0"),
        ("layer,e0,e1\n3,1,-2\n", "layer 3, expert 1 is negative"),
        ("layer,count\n0,1\n", "needs layer and expert columns"),
        ("layer,expert,e0,e1\n0,0,1,2\n0,1,3,4\n", "needs a count column"),
        ("layer,expert,count\n0,1,5\n0,2,7\n", "no row for expert 0"),
        ("layer,expert,count\n0,0,5\n0,2000000000,7\n", "number must be from 0 to 4,095"),
        ("layer,e0,e1\n", "no rows of loads"),
    ],
)
def test_a_doubtful_table_is_refused_with_the_place(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_another_encoding_is_named(read):
    with pytest.raises(InputError, match="not UTF-8"):
        read("5,0,7\n", "utf-16")
