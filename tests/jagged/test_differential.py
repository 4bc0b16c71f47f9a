"""Random chains of ragged ops against the per-sequence loop. INDUCTOR_NT_PROGRAMS sets how many run."""

import os

import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from .batches import Form
from .op_check import check_rows
from .op_table import Row

# (x, t) -> an NJT of the same sequences. Each keeps values near 1, so that one tolerance serves any chain.
STEPS = {
    "softmax": lambda x, t: x.softmax(t.j),
    "log_softmax": lambda x, t: x.log_softmax(t.j).tanh(),
    "cumsum": lambda x, t: x.cumsum(t.j).tanh(),
    "flip": lambda x, t: x.flip(t.j),
    "centre": lambda x, t: x - x.mean(t.j, keepdim=True),
    "scale": lambda x, t: x * t.q,
    "pair": lambda x, t: x * t.y.tanh(),
    "where": lambda x, t: torch.where(t.y > 0, x, t.q),
    "share": lambda x, t: x / (1 + x.square().sum(t.j, keepdim=True)),
    "below peak": lambda x, t: (x - (x + t.y).amax(t.j, keepdim=True)).tanh(),
    "last dim": lambda x, t: x.softmax(-1),
}
ENDS = {
    "rows": lambda x, t: x,
    "sum": lambda x, t: x.sum(t.j),
    "logsumexp": lambda x, t: x.logsumexp(t.j),
    "mean of all": lambda x, t: x.mean(tuple(range(1, x.dim()))),
    "prod": lambda x, t: (1 + x / 64).prod(t.j),
    "tail": lambda x, t: x[(*(slice(None) for _ in range(t.j)), slice(1, None))].sum(t.j),
    "joined": lambda x, t: torch.cat([x, t.q], t.j).var(t.j, correction=0),
    "matmul": lambda x, t: x @ t.w,
    "contract": lambda x, t: x.mT @ t.y / 8,
}
ONLY_MATRICES = ("matmul", "contract")


@st.composite
def programs(draw, dtypes):
    trailing = tuple(draw(st.lists(st.sampled_from([1, 2, 3, 17]), max_size=2)))
    form = Form(
        sizes=tuple(draw(st.lists(st.sampled_from([0, 1, 2, 5, 33, 300]), min_size=1, max_size=6))),
        trailing=trailing,
        holes=draw(st.booleans()),
        margins=draw(st.booleans()),
        ragged_dim=draw(st.integers(1, len(trailing) + 1)),
        index_dtype=draw(st.sampled_from([torch.int32, torch.int64])),
        max_seqlen=draw(st.sampled_from([None, 2, 300])),
    )
    steps = draw(st.lists(st.sampled_from(list(STEPS)), min_size=1, max_size=4))
    is_matrix = len(trailing) == 1 and form.ragged_dim == 1
    end = draw(st.sampled_from([name for name in ENDS if is_matrix or name not in ONLY_MATRICES]))
    return form, steps, end, draw(st.sampled_from(dtypes)), draw(st.booleans())


def check(program, device, wrap):
    form, steps, end, dtype, strided = program

    def chain(t):
        x = t.x
        for step in steps:
            x = STEPS[step](x, t)
        return ENDS[end](x, t)

    def restride(values):
        values.data = values.movedim(0, -1).contiguous().movedim(-1, 0)

    torch.manual_seed(0)
    row = Row("chain", " ".join([*steps, end]), chain, rank=None, needs_rows="below peak" in steps)
    assert check_rows([row], form, dtype, device, wrap, restride if strided else None)


def explore(count, dtypes, body):
    count = int(os.environ.get("INDUCTOR_NT_PROGRAMS", count))
    options = settings(
        max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    seed(int(os.environ.get("INDUCTOR_NT_SEED", 0)))(
        options(given(programs(dtypes))(lambda program: body(program)))
    )()


def test_eager(device):
    dtypes = [torch.float32, *([torch.float64] if device.type in ("cpu", "cuda") else [])]
    explore(150, dtypes, lambda program: check(program, device, lambda fn: fn))


def test_eager_sums_that_cancel_keep_their_precision():
    form = Form(sizes=(1, 33, 300, 2, 300, 1), trailing=(2, 3), holes=True, ragged_dim=3)
    check((form, ["scale", "centre", "scale", "cumsum"], "tail", torch.float32, False), "cpu", lambda fn: fn)


def test_traced():
    def body(program):
        torch._dynamo.reset()
        dynamic = len(program[1]) % 2 == 0
        check(
            program, "cpu", lambda fn: torch.compile(fn, backend="aot_eager", fullgraph=True, dynamic=dynamic)
        )

    explore(4, [torch.float64], body)


def test_compiled(target):
    def body(program):
        torch._dynamo.reset()
        check(program, target.device, lambda fn: target.compile(fn, dynamic=len(program[1]) % 2 == 0))

    explore(3, [torch.float32], body)
