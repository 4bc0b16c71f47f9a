"""Where each op keeps its dims. It is row-wise if neither the batch dim nor the ragged one is among them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from . import unused
from .dispatch import add_rule, decline
from .errors import along, name_of
from .jagged import is_njt, wrap_dim
from .operands import is_shared
from .rowwise import call_with, map_rows

# (args, kwargs) -> the dim or dims that a call works along. None stands for all.
Dims = Callable[[Sequence[Any], dict[str, Any]], Any]


def argument(position: int, default: Any = None, *names: str) -> Dims:
    def find(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if position < len(args):
            return args[position]
        return next((kwargs[name] for name in names or ("dim", "dims") if name in kwargs), default)

    return find


def listed(*names: str) -> Dims:
    """For ``x.flip(1, 2)`` as well as ``x.flip((1, 2))``."""
    return lambda args, kwargs: args[1:] if len(args) > 2 else argument(1, None, *names)(args, kwargs)


def _keyword(default: Any = None) -> Dims:
    return lambda args, kwargs: kwargs.get("dim", default)


def _these(*dims: int) -> Dims:
    return lambda args, kwargs: dims


def _last(count: int) -> Dims:
    return _these(*range(-count, 0))


def _or_all(find: Dims) -> Dims:
    """An empty list of dims means all of them."""
    return lambda args, kwargs: (
        None if isinstance(dims := find(args, kwargs), Sequence) and not dims else dims
    )


def _padded(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return [-1 - at // 2 for at, width in enumerate(argument(1, (), "pad")(args, kwargs)) if width != 0]


def _repeated(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    counts = listed("repeats", "dims")(args, kwargs)
    counts = counts if isinstance(counts, Sequence) else [counts]
    rank = argument(0, None, "input")(args, kwargs).dim()
    return (
        None if len(counts) > rank else [-1 - at for at, count in enumerate(reversed(counts)) if count != 1]
    )


def _transformed(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    sizes, dims = argument(1, None, "s")(args, kwargs), argument(2)(args, kwargs)
    return range(-len(sizes), 0) if dims is None and sizes is not None else dims


def _quantiles(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Several would get a dim of their own, before the batch dim."""
    return [0] if getattr(argument(1, None, "q")(args, kwargs), "ndim", 0) else argument(2)(args, kwargs)


def _after_channels(args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return range(2, args[0].dim())


class Row(NamedTuple):
    names: str
    dims: Dims
    broadcasts: bool = (
        False  # Its dense operands do, as in a pointwise op. Otherwise each row reads them whole.
    )
    safe: unused.Safe | None = None
    is_view: bool = False


TABLE = [
    Row(
        """sum nansum mean nanmean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp
        count_nonzero hash_tensor median nanmedian""",
        _or_all(argument(1)),
    ),
    Row("aminmax", _keyword()),
    Row("norm vector_norm", _or_all(argument(2))),
    Row("quantile nanquantile", _quantiles),
    Row("cumsum cumprod cummax cummin logcumsumexp softmax log_softmax softmin narrow_copy", argument(1)),
    Row("sort argsort mode glu", argument(1, -1)),
    Row("topk kthvalue", argument(2, -1)),
    Row("normalize", argument(2, 1)),
    Row("gumbel_softmax", _keyword(-1)),
    Row("flip", listed("dims")),
    Row("fliplr local_response_norm", _these(1)),
    Row("roll repeat_interleave", _or_all(argument(2))),
    Row("rot90", argument(2, (0, 1))),
    Row("repeat tile", _repeated),
    Row("pad constant_pad_nd", _padded),
    Row("select narrow unflatten", argument(1), is_view=True),
    Row("unbind", argument(1, 0), is_view=True),
    Row("split split_with_sizes chunk tensor_split unsafe_split unsafe_chunk", argument(2, 0), is_view=True),
    Row("hsplit", _these(1), is_view=True),
    Row("dsplit", _these(2), is_view=True),
    Row("view_as_real real imag", _last(0), is_view=True),
    Row("view_as_complex", _last(1), is_view=True),
    Row("index_select index_add index_copy index_fill index_reduce", argument(1)),
    Row("gather scatter scatter_add scatter_reduce", argument(1), safe=unused.valid_indices),
    Row("take_along_dim", argument(2), broadcasts=True, safe=unused.valid_indices),
    Row("select_scatter slice_scatter", argument(2, 0)),
    Row("one_hot", _last(0), safe=unused.valid_indices),
    Row("bucketize", _last(0)),
    Row("vander", _last(1)),
    Row("unravel_index", _last(0), safe=unused.valid_indices),
    Row("diff", argument(2, -1), broadcasts=True),
    Row("gradient", _keyword()),
    Row("trapezoid cumulative_trapezoid trapz vecdot", _keyword(-1), broadcasts=True),
    Row("cosine_similarity", argument(2, 1), broadcasts=True),
    Row("pairwise_distance", _last(1), broadcasts=True),
    Row("cdist", _last(2), broadcasts=True),
    Row("fft ifft rfft irfft hfft ihfft", argument(2, -1)),
    Row("fft2 ifft2 rfft2 irfft2 hfft2 ihfft2", argument(2, (-2, -1))),
    Row("fftn ifftn rfftn irfftn hfftn ihfftn", _transformed),
    Row("fftshift ifftshift", _or_all(argument(1))),
    Row("tril triu", _last(2)),
    Row("pixel_shuffle pixel_unshuffle", _last(3)),
    Row("avg_pool1d max_pool1d lp_pool1d adaptive_avg_pool1d adaptive_max_pool1d", _last(1)),
    Row("avg_pool2d max_pool2d lp_pool2d adaptive_avg_pool2d adaptive_max_pool2d", _last(2)),
    Row("avg_pool3d max_pool3d lp_pool3d adaptive_avg_pool3d adaptive_max_pool3d", _last(3)),
    Row("interpolate", _after_channels),
    Row("matrix_norm", argument(2, (-2, -1)), safe=unused.a_real_row),
    Row(
        """det slogdet logdet inv inverse pinv pinverse cholesky matrix_exp matrix_power matrix_rank qr svd svdvals
        eig eigh eigvals eigvalsh cholesky_inverse geqrf inv_ex cholesky_ex cond lu lu_factor lu_factor_ex
        ldl_factor ldl_factor_ex linalg.polar""",
        _last(2),
        safe=unused.a_real_row,
    ),
    Row(
        "solve solve_ex solve_triangular triangular_solve cholesky_solve",
        _last(2),
        broadcasts=True,
        safe=unused.a_real_row,
    ),
]


def on_feature_dims(row: Row, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    operands = [*args, *kwargs.values()]
    like = next(filter(is_njt, operands), None)
    if like is None:
        return NotImplemented
    dims = wrapped_dims(like, row.dims(args, kwargs))
    if 0 in dims or like._ragged_idx in dims:
        decline(name_of(func), along(like, dims))
    in_place = func.__name__.endswith("_")
    if (in_place or not row.broadcasts) and like is not operands[0]:
        decline(name_of(func), "its first operand must be jagged if another is")
    # The rest go to the op as they are: sizes, options, and tensors such as the index of index_select.
    lined_up = [
        at for at, operand in enumerate(operands) if is_njt(operand) or not _is_whole(operand, like, row)
    ]
    if not row.broadcasts and not all(is_njt(operands[at]) for at in lined_up):
        decline(
            name_of(func),
            f"it pairs rows along dim {like._ragged_idx} (the ragged dim), which a dense operand lacks",
        )

    def dense(*rows: Tensor) -> Any:
        given = dict(zip(lined_up, rows))
        return call_with(func, len(args), kwargs, *(given.get(at, old) for at, old in enumerate(operands)))

    before = sum(dim < like._ragged_idx for dim in dims)
    return map_rows(
        dense,
        like,
        [operands[at] for at in lined_up],
        weights=[operand for at, operand in enumerate(operands) if at not in lined_up],
        as_batch=True,
        place=lambda change: like._ragged_idx + (max(change, -before) if before else 0),
        safe=row.safe,
        is_view=row.is_view,
        in_place=in_place,
    )


def wrapped_dims(x: Tensor, dims: Any) -> list[int]:
    if dims is None or isinstance(dims, bool):  # The latter in var(x, unbiased).
        return list(range(x.dim()))
    return [wrap_dim(x, dim) for dim in (dims if isinstance(dims, Sequence) else [dims])]


def _is_whole(operand: Any, like: Tensor, row: Row) -> bool:
    if row.broadcasts:
        return is_shared(operand, like)
    return not isinstance(operand, Tensor) or operand.dim() < like.dim()


for _row in TABLE:
    add_rule(_row.names, functools.partial(on_feature_dims, _row))
    if not _row.is_view:
        add_rule(
            " ".join(f"{name}_" for name in _row.names.split()), functools.partial(on_feature_dims, _row)
        )
