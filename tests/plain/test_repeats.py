"""``repeat_interleave`` with ``output_size`` under ``torch.compile``."""

import os
import subprocess
import sys

import pytest
import torch
import torch._inductor.compile_fx  # Which installs the pass.

from .compare import check, declined, stock_calls, trained

REPEATS = torch.tensor([3, 0, 1, 5, 0])


def repeat(dim, total=9):
    return lambda x, repeats: x.repeat_interleave(repeats, dim, output_size=total)


def numbers(repeats):
    return torch.repeat_interleave(repeats, output_size=9)


@pytest.mark.quick("cpu", "cuda")
def test_meaning_is_kept(target):
    cases = {
        "rows": (repeat(0), trained(5, 3), REPEATS),
        "columns, then a view": (lambda x, n: repeat(-1)(x, n).view(-1), trained(2, 5), REPEATS.int()),
        "flattened": (repeat(None), trained(1, 5, dtype=torch.bfloat16), REPEATS),
        "one count for all": (repeat(0, 8), trained(4, 2), torch.tensor([2])),
        "bool": (repeat(0), torch.rand(5, 2) < 0.5, REPEATS),
        "the numbers": (numbers, REPEATS.int()),
        "of a longer table": (lambda x, n: x[numbers(n)], trained(8, 2), REPEATS),
        "added into": (lambda x, y, n: x.index_add(0, numbers(n), y), trained(5, 2), trained(9, 2), REPEATS),
        "scaled": (lambda x, y, n: x.index_add(0, numbers(n), y, alpha=2), trained(5), trained(9), REPEATS),
    }
    check(target, cases, tolerance=1e-2)
    assert stock_calls(target) == [] and target.host_syncs() == []


@pytest.mark.quick("cpu")
def test_it_fuses_and_its_gradient_has_no_atomics(target):
    def score(x, query, repeats):
        return (x * query.repeat_interleave(repeats, 0, output_size=x.shape[0])).sum(1)

    run = None
    for repeats in (torch.tensor([300, 0, 41]), torch.tensor([5, 200, 1, 0, 170])):
        given = torch.randn(int(repeats.sum()), 16), trained(len(repeats), 16), repeats
        run = check(target, {"score": (score, *given)}, run, tolerance=1e-4, dynamic=True)
    assert len(target.sources) == 2 and stock_calls(target) == []
    assert not any("atomic_add" in kernel for kernel in target.kernels())
    assert max(buffer.numel for buffer in target.allocations()) <= 376


@pytest.mark.targets("cpu")
def test_no_repeated_rows_are_saved_for_the_gradient(target):
    def softmax(x, repeats):
        def spread(rows, reduce):
            return torch.segment_reduce(rows, reduce, lengths=repeats).repeat_interleave(
                repeats, 0, output_size=900
            )

        weights = (x - spread(x.detach(), "max")).exp()
        return weights / spread(weights, "sum")

    x, shapes = trained(900, 4).to(target.device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: shapes.append(saved.shape), lambda _: None):
        target.compile(softmax)(x, REPEATS.to(target.device) * 100)
    assert shapes.count(x.shape) == 1  # The weights.


@pytest.mark.targets("cpu")
def test_bad_repeats_raise(target):
    """As in eager mode. Stock's compiled code returns made-up rows, and ATen's kernel can corrupt the heap."""
    run = target.compile(repeat(0, 4))
    for repeats in ([2, 1], [2, 3], [5, -1]):
        with pytest.raises(RuntimeError, match="must not be negative, and must add up to output_size"):
            run(torch.ones(2, 2), torch.tensor(repeats))


@pytest.mark.targets("cpu")
def test_without_output_size_it_stays_on_stock(target):
    with declined() as reasons:
        check(target, {"rows": (repeat(0, None), torch.randn(5, 2), REPEATS)})
    assert "without output_size" in reasons[0]


def test_exported_programs_keep_atens_ops():
    class Pool(torch.nn.Module):
        def forward(self, x, repeats):
            return torch.segment_reduce(repeat(0)(x, repeats), "sum", lengths=repeats)

    program = torch.export.export(Pool(), (torch.ones(5, 2), REPEATS)).run_decompositions()
    assert "segment_reduce" in program.graph_module.code and "inductor_nt" not in program.graph_module.code


@pytest.mark.full
def test_the_switch_leaves_all_three_to_stock():
    program = """
import torch, inductor_nt
def pool(table, ids, n):
    rows = torch.nn.functional.embedding_bag(ids, table).repeat_interleave(n, 0, output_size=3)
    return torch.segment_reduce(rows, "sum", lengths=n)
report = inductor_nt.explain(pool, torch.ones(2, 2), torch.eye(2).long(), torch.tensor([1, 2]))
assert not report.lowered and "aten.segment_reduce" in str(report.fallbacks), report
"""
    subprocess.run([sys.executable, "-c", program], env=os.environ | {"INDUCTOR_NT_PLAIN": "0"}, check=True)
