"""Random graphs against ONNX's evaluator. For a longer search, widen the range of seeds."""

import pytest
from onnx_text import InferenceSession, is_native
from random_graphs import FEEDS, TYPES, RandomGraph

import fastnorm


@pytest.mark.parametrize("seed", range(16))
def test_a_graph_is_right_and_its_bits_depend_on_neither_threads_nor_history(seed):
    graph = RandomGraph(seed, types=TYPES if seed % 2 else ["float32"])
    session, other = InferenceSession(graph.model()), InferenceSession(graph.model())
    with fastnorm.num_threads(1):
        runs = [session.run(None, graph.feed(index)) for index in range(FEEDS)]
    assert is_native(session)
    for index, results in reversed(list(enumerate(runs))):
        graph.check(index, results)
        with fastnorm.num_threads(3):
            assert [y.tobytes() for y in other.run(None, graph.feed(index))] == [y.tobytes() for y in results]
