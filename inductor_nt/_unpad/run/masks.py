"""The masks of one call, and the arguments whose dims they are known to describe."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext

from ..guard.form import Mask
from ..guard.tensor import plain


class Mark(NamedTuple):
    """The dims of a tensor that a mask describes. A B of 1 is nowhere."""

    mask: Mask
    batch: int | None
    position: int


Seed = tuple[Tensor, tuple[Mark, ...]]


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """Unlike a pytree, this looks into every mapping, a tokenizer's output included."""
    if isinstance(tree, Mapping):
        return {key: map_tensors(function, item) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        return [map_tensors(function, item) for item in tree]
    return function(tree) if isinstance(tree, Tensor) else tree


def _tensors(tree: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_tensors(found.append, tree)
    return found


def _mark(mask: Mask, batch: int, position: int) -> Mark:
    return Mark(mask, None if mask.tensor.shape[0] == 1 else batch, position)


class Masks:
    def __init__(self, arguments: Any) -> None:
        self.masks: list[Mask] = []
        self.seeds: list[Seed] = []
        self._arguments = arguments
        # Whether the graph may hold a mask that the arguments do not give as (B, S).
        self.is_sought = False
        self.named: dict[str, Any] = {}

    def tensors(self) -> list[Tensor]:
        return _tensors(self._arguments)

    def guess(self, x: Tensor) -> tuple[Mark, ...]:
        """For a graph that does not tie the mask to anything: `x`, if all arguments that fit do so in the same dims."""
        return tuple(mark for own, mark in self._alike if own is x)

    @functools.cached_property
    def _alike(self) -> list[tuple[Tensor, Mark]]:
        fits = self.fits()
        is_safe = len(fits) == 1 or not any(x.is_floating_point() for x, _ in fits)  # Ids and labels.
        return fits if is_safe and len({mark for _, mark in fits}) == len(self.masks) == 1 else []

    def fits(self) -> list[tuple[Tensor, Mark]]:
        """Every way in which an argument, other than a mask, has the sizes of the first mask."""
        if not self.masks:
            return []
        keep, taken = self.masks[0].tensor, {id(x) for x, _ in self.seeds[:1]}
        found = {
            (id(x), place): (x, place)
            for x in self.tensors()
            if id(x) not in taken and x.device == keep.device and not x.is_nested
            for position, size in enumerate(x.shape)
            for batch in range(min(x.dim(), 2))
            if batch != position and (x.shape[batch], size) == keep.shape
            for place in [_mark(self.masks[0], batch, position)]
        }
        return list(found.values())


class Reader:
    """Finds the masks among the arguments of a function."""

    def __init__(self, function: Callable[..., Any], masks: tuple[Any, ...]) -> None:
        parameters = _parameters(function)
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        self._positional = [parameter.name for parameter in parameters if parameter.kind in kinds]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._masks, self._takes_any = masks, any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._wanted = {mask: _parameters(mask) for mask in masks if callable(mask)}
        self._origins: dict[Any, list[tuple[int, int, int]]] = {}

    def read(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Masks:
        named, masks = self._defaults | dict(zip(self._positional, args)) | kwargs, Masks((args, kwargs))
        masks.named = named
        for spec in self._masks:
            given = self._given(spec, named, args, kwargs)
            mask = spec(*given[0], **given[1]) if given else None if callable(spec) else _by_name(spec, named)
            if callable(spec) and mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2):
                what = (
                    f"shape {tuple(mask.shape)}" if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
                )
                raise ValueError(
                    f"inductor_nt.unpad: the mask function must give a (B, S) tensor or None, not {what}"
                )
            is_unknown = not callable(spec) and not self._takes_any and spec not in named and mask is None
            masks.is_sought |= is_unknown or (isinstance(mask, Tensor) and mask.dim() != 2)
            # Models also take masks of scores, or dicts of them, under the same name.
            if not isinstance(mask, Tensor) or mask.dim() != 2 or mask.shape[1] < 2 or mask.shape[0] == 0:
                continue
            masks.masks.append(own := Mask(plain(mask).detach().contiguous()))
            masks.seeds.append((mask, (_mark(own, 0, 1),)))
            if given:
                tensors = _tensors(given)
                origins = self._origins_of(spec, given, tensors, mask)
                masks.seeds += [(tensors[index], (_mark(own, b, s),)) for index, b, s in origins]
        return masks

    def _given(self, spec: Any, named: dict[str, Any], args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        """A mask function's arguments: those that it names, or else the model's. None if one it needs is None."""
        if not callable(spec):
            return None
        wanted = [p for p in self._wanted[spec] if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        is_named = len(wanted) == len(self._wanted[spec]) and all(
            p.kind is not p.POSITIONAL_ONLY for p in wanted
        )
        if is_named and all(p.name in named or p.default is not p.empty for p in wanted):
            if any(p.default is p.empty and named[p.name] is None for p in wanted):
                return None
            return (), {p.name: named[p.name] for p in wanted if p.name in named}
        if (
            len(wanted) == len(self._wanted[spec])
            and all(name in named for name in self._positional[: len(wanted)])
            and len(wanted) <= len(self._positional)
        ):
            return [named[name] for name in self._positional[: len(wanted)]], {}
        return args, kwargs

    def _origins_of(
        self, spec: Any, given: Any, tensors: list[Tensor], mask: Tensor
    ) -> list[tuple[int, int, int]]:
        """Which tensors the mask takes its dims from, and which of their dims."""
        key = spec, tuple(given[1]), tuple(tuple(min(size, 2) for size in x.shape) for x in tensors)
        if key not in self._origins:
            self._origins[key] = _trace_dims(spec, given)
        origins = self._origins[key]
        return [
            (i, b, s)
            for i, b, s in origins
            if (tensors[i].shape[b], tensors[i].shape[s]) == mask.shape and tensors[i].device == mask.device
        ]


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # A builtin.
        return [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]


def _by_name(name: str, named: dict[str, Any]) -> Any:
    holders = [named, *(item for item in named.values() if isinstance(item, Mapping))]
    return next((holder[name] for holder in holders if name in holder), None)


def _trace_dims(function: Callable[..., Any], given: Any) -> list[tuple[int, int, int]]:
    """Run the function on tensors whose every dim has a symbol of its own, and see which the mask has."""
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

    def fake(x: Tensor) -> Tensor:
        context: Any = StatelessSymbolicContext(dynamic_sizes=[DimDynamic.DYNAMIC] * x.dim())
        return mode.from_tensor(
            torch.empty(x.shape, dtype=x.dtype, device=x.device), symbolic_context=context
        )

    try:
        fakes = map_tensors(fake, given)
        with mode:
            batch, position = map(str, function(*fakes[0], **fakes[1]).shape)
    except Exception:  # It reads data. The graph may still tie the mask to its tensors.
        return []
    found = []
    for index, x in enumerate(_tensors(fakes)):
        sizes = list(map(str, x.shape))
        if position.isidentifier() and sizes.count(position) == 1 and x.dim() > 1:
            # A mask from lengths shares only S with its tensor. Then B is taken to be the first other dim.
            found.append(
                (
                    index,
                    sizes.index(batch) if batch in sizes else int(sizes[0] == position),
                    sizes.index(position),
                )
            )
    return found
