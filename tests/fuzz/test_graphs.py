import pytest

from fuser import ops
from fuser.symbolic import TRUE, const, substitute
from tests.fuzz.graphs import Graph
from tests.ops.invariants import check_invariants


@pytest.mark.parametrize("first", range(0, 300, 50))
def test_the_ir_of_random_graphs_means_what_numpy_computed(first):
    reused = []
    for seed in range(first, first + 50):
        graph = Graph(seed)
        fusion = graph.fd.bind(graph.inputs[0], graph.symbolic_axes)
        check_invariants(fusion)
        graph.check(ops.evaluate(fusion, graph.inputs[0]))
        if graph.outer:
            symbols = dict.fromkeys(fusion.sizes.examples, const(graph.outer[1]))
            reused.append(all(substitute(x, symbols) is TRUE for x in fusion.sizes.guards))
            if reused[-1]:
                graph.check(ops.evaluate(fusion, graph.inputs[1]), world=1)
    assert sum(reused) > 0.7 * len(reused)


@pytest.mark.parametrize("seed", [505, 7067, 21022])
def test_graphs_that_found_faults_with_every_free_size_a_symbol(seed, device):
    Graph(seed).run(device, all_symbolic=True)


FAULTS = {
    "a reduction inside its consumer's thread loop": ("sim", 129),
    "partial sums with as many chunks as columns": ("sim", 274),
    "a wide load of another thread's elements, written in place": ("sim", 4500),
    "outputs whose rows map to the vectors of a row": ("sim", 20084),
    "a seam along an axis that is added into an array": ("cpu", 635),
    "a producer that lacks a reduced axis": ("cpu", 761),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_graphs_that_found_faults(fault):
    device, seed = FAULTS[fault]
    Graph(seed).run(device)


def test_symbolic_programs_usually_serve_a_second_size():
    graphs = [graph for graph in map(Graph, range(2000, 2070)) if graph.outer]
    assert sum(graph.run("cpu") for graph in graphs) > 0.5 * len(graphs)
