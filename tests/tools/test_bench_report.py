"""The benchmark's arithmetic, on figures whose means can be worked out by hand."""

from tools import bench_report as report


def figures(fuser, eager, compiled, jax, copy, firsts=(0.1, 2.0, 0.05)):
    times = {"fuser": fuser, "eager": eager, "torch.compile": compiled, "JAX": jax, "copy": copy}
    return times | {f"first {who}": taken for who, taken in zip(report.COMPILERS, firsts)}


RUN = {
    "swiglu": figures(0.002, 0.1, 0.004, 0.009, 0.002),  # 2x the best peer, 1x the copy
    "layer_norm": figures(0.004, 0.032, 0.05, 0.04, 0.001),  # 8x, 4x
    "adamw_step": figures(0.002, 0.1, 0.1, 0.001, 0.001),  # 0.5x, 2x
    "decode_rope": figures(1e-5, 1, 1, 1, 1e-9, firsts=(0.1, 32.0, 0.8)),
}


def test_the_groups_divide_the_large_workloads():
    core, others, everything = report.GROUPS.values()
    assert (len(core), len(others)) == (15, 10)
    assert core + others == everything


def test_means_are_geometric_against_the_best_peer_and_leave_out_small_workloads():
    lines = report.summary({"full size": RUN}).splitlines()
    assert "| full size, core | 2 | 4.00x | 2.00x swiglu | 2.00x | 4.00x layer_norm |" in lines
    assert "| full size, all | 3 | 2.00x | 0.50x adamw_step | 2.00x | 4.00x layer_norm |" in lines
    assert any(line.startswith("| full size, other models | 1 | 0.50x |") for line in lines)


def test_first_calls_count_every_workload_and_show_losses():
    lines = report.summary({"full size": RUN}).splitlines()
    assert "| torch.compile | 40.00x | 20.00x swiglu |" in lines
    assert "| JAX | 1.00x | 0.50x swiglu |" in lines


def test_a_row_leaves_an_absent_peer_blank():
    times = {who: taken for who, taken in RUN["adamw_step"].items() if "JAX" not in who}
    row = "| adamw_step | 2.00 | 100 | 100 |  | 1.00 | 50.00x | 2.00x | 100 | 2000 |  |"
    assert report.row("adamw_step", times) == row
