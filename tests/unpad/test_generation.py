"""`generate` packs the prompt, and its decoding steps compile once."""

import copy

import pytest
import torch

import inductor_nt

from . import zoo
from .oracle import Pair, assert_alike, cases
from .test_compiling import Counting
from .training import MOST_WORK, counted

pytestmark = pytest.mark.filterwarnings("error:inductor_nt.unpad")
THIRD_FULL = (30, 2, 5, 3, 9, 4, 2, 6)


def generate(model, inputs, steps, **options):
    options |= {"max_new_tokens": steps, "min_new_tokens": steps, "do_sample": False}
    out = model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options)
    return [out.sequences, *out.logits]


# The model, and the options of `generate`.
WAYS = {
    "dynamic": (("llama", "ForCausalLM"), {}),
    "static": (("llama", "ForCausalLM"), {"cache_implementation": "static"}),
    "beams": (("gpt2", "ForCausalLM"), {"num_beams": 2}),
    "window": (("mistral", "ForCausalLM"), {}),
    "written out": (("qwen3", "ForCausalLM", "eager"), {}),
    "encoder": (("t5", "ForSeq2SeqLM"), {}),
}


@pytest.mark.parametrize("name", cases(WAYS, ["dynamic"]))
def test_generate(name):
    (build, options), backend = WAYS[name], Counting()
    model, side = zoo.build(*build), "right" if name == "encoder" else "left"
    ours, inputs = (
        inductor_nt.unpad(copy.deepcopy(model), backend=backend),
        zoo.batch(side, lengths=THIRD_FULL),
    )
    assert_alike(generate(ours, inputs, 4, **options), generate(model, inputs, 4, **options), 1e-3)
    graphs, longer = len(backend.attentions), zoo.batch(side, lengths=(9, 14, 3))
    assert_alike(generate(ours, longer, 12, **options), generate(model, longer, 12, **options), 1e-3)
    assert len(backend.attentions) == graphs
    padded, packed = (
        counted(lambda one=one: generate(one, inputs, 2, **options))[1] for one in (model, ours)
    )
    assert packed < MOST_WORK * padded


@pytest.mark.full
def test_steps_on_a_guarded_cache_compile_each_kind_of_layer_once():
    counts = []
    for layers in (3, 6):
        model, backend = zoo.build("llama", "ForCausalLM", "eager", num_hidden_layers=layers), Counting()
        ours, inputs = inductor_nt.unpad(copy.deepcopy(model), backend=backend), zoo.batch("left")
        assert_alike(generate(ours, inputs, 4), generate(model, inputs, 4), 1e-3)
        counts.append(len(backend.attentions))
    assert counts[1] <= counts[0] + 2


def prompt(**changes):
    inputs = zoo.batch("left")
    return inputs | {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)} | changes


def cache_of(output):
    cache = next(x for x in output.values() if hasattr(x, "layers"))
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


@torch.no_grad()
def test_the_cache_of_a_prompt_is_plain_and_exact_at_its_padding_too():
    pair, inputs = Pair(zoo.build("llama", "ForCausalLM", num_hidden_layers=2)), prompt()
    assert pair.check((), inputs, lambda output: [output.logits, *cache_of(output)]) == (1, [])
    assert {type(x) for x in cache_of(pair.observe((), inputs)[0])} == {torch.Tensor}


OTHER_PADDING = {
    "tokens": lambda: prompt(input_ids=torch.randint(100, (5, 11))),
    "positions": lambda: prompt(position_ids=torch.arange(11).repeat(5, 1)),
    "on the right": lambda: (
        prompt() | zoo.batch("right") | {"position_ids": torch.zeros(5, 11, dtype=torch.long)}
    ),
}


@pytest.mark.parametrize("name", cases(OTHER_PADDING, ["on the right"]))
@torch.no_grad()
def test_padded_positions_that_differ_get_their_own_values(name):
    pair = Pair(zoo.build("llama", "ForCausalLM", num_hidden_layers=2))
    assert pair.check((), OTHER_PADDING[name](), cache_of, may_read=True) == (1, [])
