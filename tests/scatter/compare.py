"""Run many functions as one compiled graph, and compare with eager bit for bit."""

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def copy_to(device, arguments):
    """Copies of the tensors in `arguments`, with the same strides and sharing memory in the same way."""
    bases = {}

    def copy(tensor):
        base = tensor if tensor._base is None else tensor._base
        moved = bases.setdefault(id(base), base.detach().to(device, copy=True))
        if tensor is base:
            return moved.requires_grad_(tensor.requires_grad)
        return moved.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, copy, arguments)


def same_bits(actual, expected):
    """NaNs count as equal: eager's own payloads differ between its scalar and vector code."""
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if actual.is_complex():
        return torch.equal(actual, expected)
    bits = BITS[actual.element_size()]
    same = actual.view(bits) == expected.view(bits)
    return bool((same | (actual.double().isnan() & expected.double().isnan())).all())


def whole(tensor):
    return tensor if tensor._base is None else tensor._base


def check_all(target, cases, **compile_kwargs):
    """`cases` maps a name to (function, *arguments). Checks results, and arguments with what is around them."""
    functions = [case[0] for case in cases.values()]

    def run_all(arguments):
        return [function(*given) for function, given in zip(functions, arguments)]

    reference = [copy_to("cpu", case[1:]) for case in cases.values()]
    arguments = [copy_to(target.device, case[1:]) for case in cases.values()]
    expected = run_all(reference)
    actual = target.compile(run_all, **compile_kwargs)(arguments)

    def tensors(result, given):
        results = [leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        return results + [whole(leaf) for leaf in tree_leaves(given) if isinstance(leaf, torch.Tensor)]

    wrong = [
        name
        for name, *sides in zip(cases, actual, arguments, expected, reference)
        if not all(same_bits(a, b) for a, b in zip(tensors(*sides[:2]), tensors(*sides[2:]), strict=True))
    ]
    assert not wrong, f"differs from eager: {wrong}"
    return actual, arguments
