"""Random programs of views, casts, writes and reads, and their comparison with eager."""

import random
import re

import torch

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.uint8, torch.bool)


class Program:
    """Source code and arguments, both decided by the seed. Each line is tried in eager as it is drawn.

    Arithmetic stays exact, so that fusing it changes nothing and results can be compared bit for bit.
    """

    def __init__(self, seed, has_dtype=lambda dtype: True):
        self.seed, self.random = seed, random.Random(seed)
        self.dtypes = [dtype for dtype in (*FLOATS, *FLOATS[:2], *INTEGERS) if has_dtype(dtype)]
        self.generator = torch.Generator().manual_seed(seed)
        self.recipes, self.scope, self.lines = {}, {"torch": torch}, []
        self.writable, self.results = [], []
        for _ in range(self.random.randint(1, 2)):
            self.add_destination()
        steps = (self.assign, self.update, self.put, self.scatter, self.functional, self.read, self.keep_view)
        for _ in range(self.random.randint(2, 7)):
            self.random.choices(steps, (6, 3, 3, 2, 1, 5, 1))[0]()
        body = "".join(f"    {line}\n" for line in self.lines)
        returned = "".join(f"{name}, " for name in self.results)
        self.source = f"def program({', '.join(self.recipes)}):\n{body}    return ({returned})\n"

    def function(self):
        scope = {"torch": torch}
        exec(self.source, scope)
        return scope["program"]

    def arguments(self, device="cpu"):
        """Fresh arguments, and the storages that they are views of."""
        storages = {}
        for storage, _ in self.recipes.values():
            storages.setdefault(id(storage), storage.to(device, copy=True))
        views = [view(storages[id(storage)]) for storage, view in self.recipes.values()]
        return views, list(storages.values())

    def argument(self, storage, view=lambda tensor: tensor):
        name = f"a{len(self.recipes)}"
        self.recipes[name] = (storage, view)
        self.scope[name] = view(storage.clone())
        return name

    def data(self, shape, dtype):
        return torch.randint(-6, 7, tuple(shape), generator=self.generator).to(dtype)

    def value(self, expression):
        return eval(expression, self.scope)

    def run(self, line):
        exec(line, self.scope)
        self.lines.append(line)

    def bind(self, expression):
        name = f"t{len(self.lines)}"
        self.run(f"{name} = {expression}")
        return name

    def add_destination(self):
        shape = [self.random.choice((2, 3, 4, 6)) for _ in range(self.random.randint(1, 3))]
        storage = self.data([*shape[:-1], shape[-1] * 2], self.random.choice(self.dtypes))
        kind = self.random.choice(("plain",) * 4 + ("strided", "transposed", "offset", "aliased", "made"))
        if kind == "aliased":
            self.writable.append(self.argument(storage, lambda tensor: tensor[..., 1:]))
        views = {
            "strided": lambda tensor: tensor[..., ::2],
            "transposed": lambda tensor: tensor.transpose(0, -1),
            "offset": lambda tensor: tensor[1:],
            "aliased": lambda tensor: tensor[..., :-1],
        }
        name = self.argument(storage, views.get(kind, lambda tensor: tensor))
        if kind == "made" and storage.dim() == 2 and storage.dtype == torch.float32:
            name = self.bind(f"{name} @ {name}.t()")
            self.results.append(name)
        elif kind == "made":
            name = self.bind(f"{name}.clone()")
            self.results.append(name)
        self.writable.append(name)

    def view(self, expression=None):
        expression = expression or self.random.choice(self.writable)
        for _ in range(self.random.randint(0, 3)):
            expression += self.view_step(self.value(expression), is_first=expression.isidentifier())
        return expression

    def view_step(self, tensor, is_first):
        if tensor.dim() == 0:
            return ".unsqueeze(0)"
        draw = self.random
        dim, other = draw.randrange(tensor.dim()), draw.randrange(tensor.dim())
        size, before = tensor.shape[dim], ":, " * dim
        start = draw.randrange(size)
        steps = [
            f"[{before}{start - draw.choice((0, size))}:{draw.randint(start + 1, size + 1)}]",
            f"[{before}{start}::{draw.randint(1, 3)}]",
            f"[{before}{start - draw.choice((0, size))}]",
            f".narrow({dim}, {start}, {draw.randint(1, size - start)})",
        ] * 2
        steps += [f".transpose({dim}, {other})", f".chunk(2, {dim})[-1]", f".unsqueeze({dim})"]
        if dim != other:
            steps.append(f".diagonal({draw.randrange(tensor.shape[other])}, {dim}, {other})")
        if size % 2 == 0:
            steps.append(f".unflatten({dim}, (2, -1))")
        if tensor.is_contiguous():
            steps.append(".view(-1)")
        if is_first and tensor._base is None and tensor.is_contiguous() and tensor.numel() >= 8:
            steps.append(f".as_strided((2, 2), (1, 3), {draw.randrange(4)})")
        return draw.choice(steps)

    def source_for(self, shape, may_broadcast=True):
        """An expression of this shape: often what is being written to, or what it held earlier."""
        for _ in range(self.random.choice((0, 4, 12))):
            candidate = self.view(self.random.choice(self.writable + self.results))
            if self.value(candidate).shape == tuple(shape):
                forms = [".clone()", ".clone()", ".float().neg()", ".float().clamp(-2, 3)"]
                return candidate + self.random.choice(forms + [".flip(0)"] * bool(shape))
        if may_broadcast and self.random.random() < 0.3:
            shape = [self.random.choice((1, size)) for size in shape[self.random.randint(0, len(shape)) :]]
        if self.random.random() < 0.3:
            return self.argument(self.source_data(shape, 2), lambda t: t[..., 1])
        return self.argument(self.source_data(shape))

    def source_data(self, shape, *trailing):
        """For even seeds, the dims of `shape` lie in memory in reverse order."""
        data = self.data([*shape, *trailing], self.random.choice(self.dtypes))
        order = [*reversed(range(len(shape))), *range(len(shape), data.dim())]
        return data if self.seed % 2 else data.permute(order).contiguous().permute(order)

    def assign(self):
        target = self.view()
        shape, kind = self.value(target).shape, self.random.random()
        if kind < 0.15:
            self.run(f"{target}.fill_({self.random.randint(0, 3)})")
        elif kind < 0.3 and self.value(target).dtype == torch.bfloat16 and target not in self.writable:
            # A cast that rounds, to values that the arithmetic here keeps exact.
            whole = self.data(shape, torch.float32)
            self.run(f"{target}.copy_({self.argument(whole * (1 + 2**-10))})")
        else:
            self.run(f"{target}.copy_({self.source_for(shape)})")

    def update(self):
        target = self.view()
        tensor = self.value(target)
        source = f"{self.source_for(tensor.shape)}.to({tensor.dtype})"
        self.run(f"{target}.{self.random.choice(self.arithmetic(tensor) or ['copy_'])}({source})")

    def arithmetic(self, tensor):
        """The updates that cannot round, whichever of the program's tensors they are given."""
        held = [value for value in self.scope.values() if isinstance(value, torch.Tensor)]
        largest = max(value.double().abs().max() for value in held)
        if tensor.dtype in (torch.bool, torch.uint8):  # Fused Metal code does not wrap a sum of bytes.
            return ["bitwise_xor_"]
        return ["add_", "sub_"] if largest <= 32 or not tensor.is_floating_point() else []

    def can_index(self, target):
        # Functionalization cannot trace an indexed write to a transpose of a reshape.
        return self.value(target).dim() > 0 and not re.search(r"(unflatten|view).*transpose", target)

    def put(self):
        target = self.view()
        tensor = self.value(target)
        if not self.can_index(target):
            return
        dim = self.random.randrange(tensor.dim())
        size = tensor.shape[dim]
        adds = "add_" in self.arithmetic(tensor) and self.random.random() < 0.4
        count = self.random.randint(1, min(size, 4))
        positions = (
            self.random.choices(range(size), k=count) if adds else self.random.sample(range(size), count)
        )
        shape = [*tensor.shape[:dim], count, *tensor.shape[dim + 1 :]]
        source = f"{self.source_for(shape, may_broadcast=False)}.to({tensor.dtype})"
        if self.random.random() < 0.5:
            index = self.argument(torch.tensor(positions))
            self.run(f"{target}.{'index_add_' if adds else 'index_copy_'}({dim}, {index}, {source})")
            return
        index = self.argument(torch.tensor([p - self.random.choice((0, size)) for p in positions]))
        if adds:
            moved = f"{source}.movedim({dim}, 0)"
            self.run(f"{target}.movedim({dim}, 0).index_put_(({index},), {moved}, accumulate=True)")
        else:
            self.run(f"{target}[{':, ' * dim}{index}] = {source}")

    def scatter(self):
        target = self.view()
        tensor = self.value(target)
        if not self.can_index(target):
            return
        source = f"{self.source_for(tensor.shape, may_broadcast=False)}.to({tensor.dtype})"
        dim = self.random.randrange(tensor.dim())
        noise = torch.rand(tensor.shape, generator=self.generator)
        count = self.random.randint(1, min(tensor.shape[dim], 4))
        index = noise.argsort(dim).narrow(dim, 0, count).contiguous()
        kind = self.random.choice(("source", "value", "add", "masked", "masked", "fill"))
        if kind == "add" and "add_" in self.arithmetic(tensor):
            self.run(f"{target}.scatter_add_({dim}, {self.argument(index // 2)}, {source})")
        elif kind == "masked":
            mask = noise.narrow(dim, 0, self.random.choice((1, tensor.shape[dim]))) < 0.5
            self.run(f"{target}.masked_scatter_({self.argument(mask)}, {source})")
        elif kind == "fill":
            self.run(f"{target}[{self.argument(noise < 0.5)}] = 1")
        else:
            self.run(f"{target}.scatter_({dim}, {self.argument(index)}, {source if kind == 'source' else 1})")

    def functional(self):
        target = self.random.choice(self.writable)
        tensor = self.value(target)
        if tensor.dim() == 0:
            return
        source = self.source_for(tensor.shape[1:], may_broadcast=False)
        name = self.bind(f"{target}.select_scatter({source}, 0, {self.random.randrange(len(tensor))})")
        if self.random.random() < 0.6:
            self.run(f"{target}.copy_({name})")
        if self.random.random() < 0.6:
            self.results.append(name)

    def read(self):
        view = self.view()
        forms = [".clone()", ".float() * 2", ".float().sum()"] + [".float().flip(-1)"] * bool(
            self.value(view).dim()
        )
        name = self.bind(f"({view}{self.random.choice(forms)})")
        if self.results and self.random.random() < 0.5:
            # An old value and a new one in one kernel.
            name = self.bind(f"{self.random.choice(self.results)}.float() + {name}.float().amax()")
        self.results.append(name)

    def keep_view(self):
        view = self.view()
        if not any(step in view for step in ("as_strided", "unflatten", "view")):
            self.writable.append(self.bind(view))


def run_rewritten_graph(function, **kwargs):
    """Like ``torch.compile``, but the graph runs in eager after Inductor's passes, with no code generated."""
    from torch._inductor import compile_fx
    from torch._inductor.fx_passes.post_grad import view_to_reshape
    from torch._inductor.virtualized import V

    def after_passes(gm, inputs, is_inference=False, **_):
        view_to_reshape(gm)
        with V.set_fake_mode(compile_fx.fake_tensor_prop(gm, inputs)):
            compile_fx._recursive_post_grad_passes(gm, is_inference=is_inference)
        return torch._functorch.aot_autograd.make_boxed_func(gm.forward)

    def backend(gm, inputs):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            return compile_fx.compile_fx(gm, inputs, inner_compile=after_passes)

    return torch.compile(function, backend=backend, fullgraph=True, **kwargs)


def compare_with_eager(programs, compile, device="cpu"):
    """Compile `programs` as one graph, and compare each result and each byte of each argument's storage."""
    functions = [program.function() for program in programs]

    def run_all(arguments):
        return [function(*given) for function, given in zip(functions, arguments)]

    torch._dynamo.reset()
    arguments, storages = zip(*(program.arguments(device) for program in programs))
    results = compile(run_all)(arguments)
    for program, function, actual, written in zip(programs, functions, results, storages):
        given, expected_storages = program.arguments()
        expected = function(*given)
        context = f"seed {program.seed}:\n{program.source}"
        for a, b in zip((*actual, *written), (*expected, *expected_storages)):
            torch.testing.assert_close(a.cpu(), b, rtol=0, atol=0, msg=lambda text, c=context: f"{c}{text}")
        shared = {s.untyped_storage().data_ptr() for s, e in zip(written, expected_storages) if e._version}
        assert all(a.untyped_storage().data_ptr() not in shared for a in actual), f"{context}aliases an input"
