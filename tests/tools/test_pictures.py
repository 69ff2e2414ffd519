import importlib.util
import itertools

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from rich.console import Console

from tshard import Partial, Replicate, Shard, distribute_tensor, draw, events
from tshard.display import pictures
from tshard.propagation import LayoutError, Spec, Topology

GROUPED = r"""
[5, 8] as [S(0), S(1, groups=2)] on 2 x 2 ranks
dim 0 \ dim 1   0:2   2:4   4:6   6:8
              +-----+-----+-----+-----+
     0:3      |  0  |  1  |  0  |  1  |
              +-----+-----+-----+-----+
     3:5      |  2  |  3  |  2  |  3  |
              +-----+-----+-----+-----+
"""


def texts(picture):
    return [[cell.text for cell in row] for row in picture.grid]


def test_uneven_and_grouped_shards():
    assert str(draw((5, 8), (2, 2), [Shard(0), Shard(1, groups=2)])) == GROUPED.strip()


def test_nested_shards_and_a_rank_without_any():
    picture = draw((3,), (2, 2), [Shard(0), Shard(0)])
    assert texts(picture) == [["dim 0", "0:1", "1:2", "2:3"], ["", "0", "1", "2"]]
    assert "Ranks that hold nothing: 3" in str(picture)


def test_terms_replicas_scalars_and_empty_tensors():
    assert texts(draw((), (2, 2), [Partial("max"), Replicate()]))[1][1] == "max(0,1; 2,3)"
    assert "no elements" in str(draw((0, 3), 2, [Shard(1)]))


def test_a_large_mesh_is_abridged():
    grid = texts(draw((4096, 64), (128, 8), [Shard(0), Replicate()]))
    assert len(grid) == pictures.MOST_ROWS + 2
    assert grid[2] == ["32:64", "8,9,...,15"] and grid[-1] == ["...", "..."]


shards = st.builds(Shard, st.integers(0, 1), st.sampled_from([1, 2, 3]), st.sampled_from([1, 2]))


@settings(max_examples=150)
@given(st.tuples(*[st.sampled_from([1, 5, 6, 12])] * 2), st.integers(1, 3), shards, shards)
def test_every_cell_names_the_rank_that_holds_it(shape, size, first, second):
    mesh = Topology((size, 2))
    try:
        spec = Spec(mesh, shape, [first, second])
    except LayoutError:
        assume(False)
    owners = torch.full(shape, -1)
    for rank, at in enumerate(itertools.product(range(size), range(2))):
        held = []
        for dim in (0, 1):
            spans = spec.spans(dim, at)
            indices = torch.arange(shape[dim]).view([span[0] for span in spans])
            held.append(indices[tuple(slice(a, a + n) for _, a, n in spans)].flatten())
        owners[held[0][:, None], held[1]] = rank
    header, *rows = texts(pictures.picture_of(spec))
    for row in rows:
        for column, text in zip(header[1:], row[1:], strict=True):
            if text != "...":
                block = tuple(slice(*map(int, label.split(":"))) for label in (row[0], column))
                assert owners[block].unique().tolist() == [int(text)]
                owners[block] = -1
    assert "..." in header or owners.max() == -1


def test_rich_colours_each_shard_and_is_optional(capsys, monkeypatch):
    picture = draw((4, 4), 2, [Shard(0)])
    Console(force_terminal=True, color_system="truecolor", no_color=False).print(picture)
    assert capsys.readouterr().out.count("48;2;") >= 2
    picture.show()
    assert "[4, 4] as [S(0)] on 2 ranks\n┌" in capsys.readouterr().out
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    picture.show()
    assert capsys.readouterr().out == f"{picture}\n"
    assert picture._repr_html_().count("background: #") == 2


@pytest.mark.parametrize("arguments", [(torch.ones(3),), ((3,),), ((-1,), 2), ("ab", 2)])
def test_other_arguments_are_refused(arguments):
    with pytest.raises(TypeError, match="draw takes a ShardedTensor alone"):
        draw(*arguments)


@pytest.mark.distributed((2, 2))
def test_a_live_tensor_shows_global_ranks_and_sends_nothing(mesh):
    x = distribute_tensor(torch.ones(3), mesh["x"], [Shard(0)])
    with events.watch() as seen:
        picture = draw(x)
    column = mesh.get_local_rank("y")
    assert texts(picture)[1][1:] == [str(column), str(column + 2)] and not seen
