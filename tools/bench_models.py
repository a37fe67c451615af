"""Time a language model under fuser, Inductor and eager PyTorch.

    python -m tools.bench_models                     # prefill, decode and a training step
    python -m tools.bench_models first_call          # each in a new process, with empty caches
    python -m tools.bench_models restart             # and with those that such a process has left
    python -m tools.bench_models decode --backends fuser eager

Results are checked against eager's first. The contestants then take turns in one process.
On a busy machine set OMP_WAIT_POLICY=passive, and go by the processors' time.
"""

import argparse
import copy
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BACKENDS = ("fuser", "inductor", "eager")
STARTS = {"first_call": 1, "restart": 2}  # how many processes each takes


def load(arguments):
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(model.config.vocab_size, (1, arguments.tokens), generator=generator)
    return model.eval(), tokens


def compiled(model, backend):
    return model if backend == "eager" else torch.compile(model, backend=backend)


def prefill(model, run, tokens):
    return torch.no_grad()(lambda: run(tokens).logits)


def decode(model, run, tokens):
    """Each turn adds a token to the KV cache, so no two see the same sizes."""
    with torch.no_grad():
        cache = copy.deepcopy(model(tokens).past_key_values)
    token = tokens[:, -1:].clone()
    return torch.no_grad()(lambda: run(token, past_key_values=cache).logits)


def training(model, run, tokens):
    """Forward, loss and backward. The optimiser would be the same eager code for all."""

    def step():
        model.zero_grad()
        run(tokens, labels=tokens, use_cache=False).loss.backward()
        return model.get_input_embeddings().weight.grad

    return step


WORKLOADS = {"prefill": (prefill, 1), "decode": (decode, 4), "training": (training, 0.5)}


def seconds(function):
    """On the clock, and of the processors: ours on all threads, and our children's."""

    def now():
        used = os.times()
        return time.perf_counter(), time.process_time() + used.children_user + used.children_system

    start = now()
    function()
    return [after - before for before, after in zip(start, now())]


def compare(name, model, tokens, arguments):
    """Each backend's median time. Three calls come first, in which sizes become symbolic."""
    torch.compiler.reset()
    workload, share = WORKLOADS[name]
    steps = {x: workload(model, compiled(model, x), tokens) for x in arguments.backends}
    reference = workload(model, model, tokens)
    for _ in range(3):
        expected = reference()
        for step in steps.values():
            torch.testing.assert_close(step(), expected, rtol=1e-3, atol=1e-3)
    times = {backend: [] for backend in steps}
    for turn in range(max(1, int(arguments.turns * share))):
        for backend in list(steps)[:: 1 if turn % 2 else -1]:
            times[backend].append(seconds(steps[backend]))
    return {backend: [*map(statistics.median, zip(*x))] for backend, x in times.items()}


def first_call(backend, arguments, processes):
    """That of the last of some processes, which share their caches."""
    command = [sys.executable, "-m", "tools.bench_models", "--child", backend]
    command += ["--model", arguments.model, "--tokens", str(arguments.tokens)]
    with tempfile.TemporaryDirectory() as empty:
        caches = {"TORCHINDUCTOR_CACHE_DIR": empty, "FUSER_CACHE_DIR": empty, "TMPDIR": empty}
        for _ in range(processes):
            output = subprocess.check_output(command, env=os.environ | caches, text=True)
    return [*map(float, output.split()[-2:])]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join([*STARTS, *WORKLOADS]))
    parser.add_argument("--backends", nargs="+", default=BACKENDS)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - {*STARTS, *WORKLOADS}:
        parser.error(f"there is no workload {unknown.pop()!r}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, tokens = load(arguments)
    if arguments.child:
        print(*seconds(lambda: prefill(model, compiled(model, arguments.child), tokens)()))
        return
    print(f"| ms (of processors) | {' | '.join(arguments.backends)} |")
    print(f"|---|{'--:|' * len(arguments.backends)}")
    for name in arguments.workloads or WORKLOADS:
        if name in STARTS:
            times = {x: first_call(x, arguments, STARTS[name]) for x in arguments.backends}
        else:
            times = compare(name, model, tokens, arguments)
        cells = (f"{wall * 1e3:.1f} ({used * 1e3:.1f})" for wall, used in times.values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
