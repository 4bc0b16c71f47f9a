"""Each rule against its real op. `op_samples.py` has the method."""

import pytest

from inductor_nt._unpad import rule

from . import op_samples

# One row for each record: an op of torch's samples that it is asked about.
ROWS = {
    "Elementwise": "atan2",
    "Copy": "clone",
    "KeepsZeros": "neg",
    "Sum": "sub",
    "Product": "mul",
    "Quotient": "div.no_rounding_mode",
    "Bound": "clamp_min",
    "Choose": "where",
    "FillInOrder": "masked_scatter",
    "Membership": "isin",
    "ByChannel": "nn.functional.prelu",
    "Along": "nn.functional.cosine_similarity",
    "Largest": "amax",
    "Softmax": "softmax",
    "LogSoftmax": "log_softmax",
    "Scan": "cumsum",
    "Assign": "select_scatter",
    "Scatter": "scatter",
    "ScatterAdd": "scatter_add",
    "Solve": "linalg.solve",
    "Cross": "linalg.cross",
    "Search": "searchsorted",
    "Item": "aminmax",
    "Rearrange": "tile",
    "RepeatEach": "repeat_interleave",
    "Cut": "tensor_split",
    "Slice": "narrow",
    "Sort": "sort",
    "Gather": "gather",
    "Pad": "constant_pad_nd",
    "Join": "cat",
    "Index": "__getitem__",
    "Reshape": "reshape",
    "Expand": "expand",
    "Permute": "permute",
    "Unfold": "unfold",
    "Diagonal": "diagonal",
    "OntoDiagonal": "diag_embed",
    "Linear": "nn.functional.linear",
    "Bilinear": "nn.functional.bilinear",
    "Matmul": "matmul",
    "AddedMatmul": "baddbmm",
    "Einsum": "einsum",
    "Contraction": "tensordot",
    "Distances": "cdist",
    "Embedding": "nn.functional.embedding",
    "Convolution": "nn.functional.conv1d",
    "Gathered": "nn.functional.conv2d",
    "Transposed": "nn.functional.conv_transpose1d",
    "Pool": "nn.functional.avg_pool1d",
    "OverLastDims": "nn.functional.layer_norm",
    "OverChannels": "nn.functional.group_norm",
    "OfEachElement": "nn.functional.mse_loss",
    "OfEachVector": "nn.functional.triplet_margin_loss",
    "OverClasses": "nn.functional.cross_entropy",
    "Fused": "nn.functional.scaled_dot_product_attention",
}
# No sample reaches these, so the tests of small models and the random graphs check them node by node.
IN_GRAPHS_ONLY = {
    "Full",
    "Filled",
    "GroupedMatmul",
    "Recurrence",
    "WrittenOut",
    "Opaque",
    "ByElement",
    "Selected",
}
# Row-wise on an NJT, and not here.
STAY_PADDED = {
    "narrow tensor_split repeat_interleave nn.functional.one_hot": "a size depends on the data",
    "roll split unsafe_split": "the sample works along S, and happens to change nothing",
    "nn.functional.gaussian_nll_loss": "it looks for a negative variance at every position",
    "nn.functional.local_response_norm": "it views S as part of a dim that it pools",
    "geqrf lu": "torch cannot tell the shape of the result without the data",
    "chalf hash_tensor": "torch cannot index the dtype of the result",
    "nn.functional.scaled_dot_product_attention": "the sample's keys have fewer dims than its queries",
    "linalg.matrix_rank": "the sample has a tolerance for each matrix",
    "zero_": "it only writes",
}


def test_every_record_has_a_row():
    records = {record.__name__ for records in rule.RULES.values() for record in records}
    assert records == ROWS.keys() | IN_GRAPHS_ONLY


@pytest.mark.parametrize("record", ROWS)
def test_a_rule_is_true_of_its_op(record):
    used = set()
    counts, failures = op_samples.outcomes(ROWS[record], 12, used)
    assert not failures
    assert record in {one.__name__ for one in used}
    assert counts["packed"] + counts["dense"] > 0


@pytest.mark.full
@pytest.mark.parametrize("name", op_samples.names())
def test_every_op(name):
    assert not op_samples.outcomes(name, 20)[1]
    if name not in " ".join(STAY_PADDED).split():
        assert not op_samples.stays_padded(name, 5)
