"""The real PyG and torchrec, compiled as they are written."""

import pytest
import torch
from harness.marks import import_library
from torch.testing import assert_close

from .compare import check, stock_calls, trained

PTR = torch.tensor([0, 3, 3, 40, 41])


@pytest.mark.quick("cpu")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pyg(target):
    utils = import_library("torch_geometric.utils")
    from torch_geometric.nn import aggr

    def pooled(layer):
        return lambda x, ptr: layer(x, ptr=ptr, dim_size=4, dim=0)

    cases = {
        "softmax": (lambda x, ptr: utils.softmax(x, ptr=ptr), trained(41, 4), PTR),
        "mean": (lambda x, ptr: utils.segment(x, ptr, "mean"), trained(41, 4), PTR),
        "max": (lambda x, ptr: utils.segment(x, ptr, "max"), trained(41, 4), PTR),
        "SoftmaxAggregation": (pooled(aggr.SoftmaxAggregation()), trained(41, 4), PTR),
    }
    check(target, cases)
    assert stock_calls(target) == [] and target.host_syncs() == []
    assert not any("atomic_add" in kernel for kernel in target.kernels())


@pytest.mark.targets("cpu")
@pytest.mark.parametrize("weighted", [False, pytest.param(True, marks=pytest.mark.full)])
def test_torchrec(weighted, target):
    torchrec = pytest.importorskip("torchrec", reason="it needs FBGEMM, which the Makefile installs for 2.13")
    poolings = {"clicks": "SUM", "views": "SUM" if weighted else "MEAN"}
    tables = [
        torchrec.EmbeddingBagConfig(50, 8, name, feature_names=[name], pooling=torchrec.PoolingType[pooling])
        for name, pooling in poolings.items()
    ]
    model = torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)

    def pool(ids, lengths, weights):
        features = torchrec.KeyedJaggedTensor(list(poolings), ids, weights, lengths)
        return model(features).values()

    lengths = torch.tensor([2, 0, 7, 1, 30, 0], dtype=torch.int32)
    given = torch.randint(50, (40,)), lengths, torch.rand(40) if weighted else None
    got, want, seed = target.compile(pool)(*given), pool(*given), torch.randn(3, 16)
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(result, list(model.parameters()), seed) for result in (got, want)))
    assert stock_calls(target) == [] and not any("fbgemm" in name for name in target.fallbacks())
