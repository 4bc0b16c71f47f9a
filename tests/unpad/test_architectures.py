"""Every text architecture that `transformers` can build from a tiny config, and some for speech and vision, node by node.

architectures.tsv and media.tsv have the packed share of each, in percent, and the first cause of any padding. No share
may fall.
EXPECTTEST_ACCEPT=1 writes what it finds there, and rewrites the tables in docs/unpad.md.
"""

import collections
import copy
import os
import re
from pathlib import Path

import pytest
import torch
import transformers as hf
from filelock import FileLock
from harness import cache
from transformers.models.auto import modeling_auto

import inductor_nt
from inductor_nt._unpad.api import unpadded_in
from inductor_nt._unpad.run.census import Census

from . import media, zoo
from .oracle import Pair, assert_alike, cases

TABLES = {name: Path(__file__).with_name(f"{name}.tsv") for name in ("architectures", "media")}
PAGE = Path(__file__).parents[2] / "docs" / "unpad.md"
IS_ACCEPTED = bool(os.environ.get("EXPECTTEST_ACCEPT"))
HEADS = {
    "ForCausalLM": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "ForMaskedLM": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "ForSeq2SeqLM": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
ARCHITECTURES = {name: head for head, names in HEADS.items() for name in names}
# A size -> the names under which configs hold it.
SMALL = {
    100: "vocab_size src_vocab_size tgt_vocab_size decoder_vocab_size vocab_size_per_layer_input "
    "unpadded_vocab_size",
    64: "mamba_d_ssm",
    48: "intermediate_size ffn_dim d_ff d_inner n_inner encoder_ffn_dim decoder_ffn_dim hidden_dim dff ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp "
    "expert_ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size",
    32: "hidden_size d_model n_embd emb_dim dim embedding_size word_embed_proj_dim pooler_hidden_size d_embed "
    "embedding_dim input_embedding_size output_embedding_size attention_hidden_size lru_width",
    16: "kv_lora_rank q_lora_rank mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size "
    "rel_extent o_lora_rank index_head_dim indexer_head_dim",
    8: "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim head_dim d_kv d_head v_head_dim qk_nope_head_dim qk_rope_head_dim kv_channels "
    "linear_key_head_dim linear_value_head_dim swa_head_dim hc_lowrank",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads rotary_dim "
    "num_key_value_heads num_experts num_local_experts n_routed_experts moe_num_experts swa_num_attention_heads "
    "swa_num_key_value_heads index_topk indexer_budget d_rel",
    2: "num_experts_per_tok moe_k moe_topk eos_token_id sep_token_id linear_num_key_heads linear_num_value_heads "
    "index_n_heads indexer_n_heads time_step_rank mamba_dt_rank o_groups",
    1: "n_group topk_group pad_token_id decoder_start_token_id encoder_sparse_step "
    "decoder_sparse_step num_sparse_encoder_layers num_sparse_decoder_layers",
    0: "bos_token_id cls_token_id first_k_dense_replace moe_layer_start_index",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers num_encoder_layers"
# A scan fills 11 positions up to a whole chunk. At a width of 32 that would be most of the work, and not a few percent.
CHUNKED = "linear_key_head_dim mamba_d_ssm mamba_num_heads"
# They break the graph in loops over their data. Dynamo alone takes most of a minute for one layer of the last.
SHALLOW = "jetmoe", "longformer", "switch_transformers"
# In float32, the padded model's own gradients are further than the tolerance from the true ones.
IN_FLOAT64 = "gemma4_text", "gemma4_unified_text"
# Most of their work runs between graphs, where only `explain` counts work.
EAGER = "jetmoe", "longformer", "nllb-moe", "switch_transformers"

OWN = {
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4},
    "flint": {"mlp_only_layers": []},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "luke": {"entity_vocab_size": 10},
    "longt5": {"local_radius": 3},
    "qwen3_5_text": {"intermediate_size": 384},  # Three times the width, as published.
    "xmod": {"default_language": "en_XX"},
}


def tiny(name, layers=4):
    default = hf.AutoConfig.for_model(name)
    if default.sub_configs and not hasattr(default, "hidden_size"):
        raise ValueError("it is made of several models")
    own = default.to_dict()
    sizes = {key: size for size, keys in SMALL.items() for key in keys.split() if key in own}
    if own.keys() & set(CHUNKED.split()):
        sizes |= {key: 128 for key, size in sizes.items() if size in (32, 48)}
    depth = 1 if name in SHALLOW else layers // 2 if default.is_encoder_decoder else layers
    sizes |= {key: depth for key in DEPTHS.split() if key in own}
    sizes |= {"decoder_start_token_id": 1} if default.is_encoder_decoder else {}
    if kinds := list(dict.fromkeys(own.get("layer_types") or ())):
        kinds = (kinds * depth)[: max(depth, len(kinds))]
        sizes |= {"layer_types": kinds, "num_hidden_layers": len(kinds)}
    if "sparse" in (own.get("mlp_layer_types") or ()):  # The first layers often have no experts.
        sizes |= {"mlp_layer_types": ["sparse"] * sizes.get("num_hidden_layers", 1)}
    config = hf.AutoConfig.for_model(name, **sizes | OWN.get(name, {}))
    auto = getattr(hf, f"AutoModel{ARCHITECTURES[name]}")
    with torch.device("meta"):
        if auto.from_config(config).num_parameters() > 2e7:
            raise ValueError("it is still large")
    return auto.from_config(config, dtype=torch.float64 if name in IN_FLOAT64 else torch.float32).eval()


def inputs_for(name, side):
    inputs = zoo.batch(side, "ForMaskedLM" if side == "right" or ARCHITECTURES[name] != "ForCausalLM" else "")
    if ARCHITECTURES[name] == "ForSeq2SeqLM":
        inputs["labels"] = torch.randint(3, 100, (5, 7))
    return inputs


def stored(table):
    lines = (line.split("\t") for line in TABLES[table].read_text().splitlines())
    return {name: (int(share), cause) for name, share, cause in lines}


def compare(table, name, outcomes):
    """The first outcome is that of right padding."""
    share, reasons = round(100 * outcomes[0].share), outcomes[0].reasons
    assert not [reason for outcome in outcomes for reason in outcome.reasons if "failed" in reason]
    assert share >= stored(table).get(name, [0])[0], reasons
    if IS_ACCEPTED:
        with FileLock(cache.ROOT / "architectures.lock"):
            rows = sorted((stored(table) | {name: (share, reasons[0] if reasons else "")}).items())
            TABLES[table].write_text("".join(f"{key}\t{own}\t{cause}\n" for key, (own, cause) in rows))


@pytest.mark.parametrize("name", cases(ARCHITECTURES, ["gpt_neo"]))
def test_results_and_share(name):
    torch._dynamo.reset()
    try:
        tiny(name)(**inputs_for(name, "right")).loss.backward()
    except Exception as error:
        pytest.skip(f"the padded model does not run from a tiny config: {error!r:.100}")
    pair, outcomes = Pair(tiny(name)), []
    for side in ("right", "left"):
        inputs = inputs_for(name, side)
        outcomes.append(pair.check((), inputs, zoo.real(inputs["attention_mask"])))
        if name in EAGER and side == "right":
            with Census().taken() as census:
                call = pair.observe((), inputs)[1]
            outcomes[0] = outcomes[0]._replace(share=census.packed_share(call))
    compare("architectures", name, outcomes)


def without_noise(model):
    for owner in (model.config, *model.modules()):
        for name, rate in vars(owner).items():
            if type(rate) is float and re.search("^p$|drop|jitter|noise", name):
                vars(owner)[name] = 0.0
    return model.train()


@pytest.mark.full
@pytest.mark.parametrize(
    "name", [name for name, (share, _) in stored("architectures").items() if share >= 90]
)
def test_checkpointing_keeps_the_share(name):
    """Half of the architectures take each kind of checkpoint."""
    model, inputs = (
        without_noise(tiny(name, 4 if name in (*OWN, "recurrent_gemma") else 2)),
        inputs_for(name, "right"),
    )
    if not model.supports_gradient_checkpointing:
        pytest.skip("transformers has no checkpointing for it")
    if name == "mra":
        pytest.skip(
            "with no CUDA kernel its attention is a new leaf of zeros, which a checkpoint's graph cannot hold"
        )
    if name == "prophetnet":
        pytest.skip("its own gradients move by more than the tolerance when its weights move by 1e-7")

    def trained(one):
        one.zero_grad()
        torch.manual_seed(0)
        forward, call = unpadded_in(one), None
        if forward:
            output, call = forward.runner(forward.options).observe(forward.function, (), inputs)
        (loss := (output if forward else one(**inputs)).loss).backward()
        return [loss, *(torch.zeros_like(x) if x.grad is None else x.grad for x in one.parameters())], call

    plain = inductor_nt.unpad(copy.deepcopy(model), backend="eager")
    model.gradient_checkpointing_enable({"use_reentrant": len(name) % 2 == 0})
    got, call = trained(inductor_nt.unpad(copy.deepcopy(model), backend="eager"))
    assert_alike(got, trained(model)[0], 1e-3)
    # In training some take another course, with or without checkpoints.
    assert call.packed_share() >= 0.85 or call.packed_share() >= trained(plain)[1].packed_share(), call.notes


@pytest.mark.full
@pytest.mark.parametrize("name", [*media.SPEECH, *media.VISION])
def test_speech_and_vision(name):
    torch._dynamo.reset()
    pair = Pair(media.build(name))
    outcomes = [pair.check((), media.batch(name, side), lambda out: out.loss) for side in ("right", "left")]
    compare("media", name, outcomes)


@pytest.mark.parametrize("table", TABLES)
def test_the_docs_have_the_table(table):
    groups = collections.defaultdict(list)
    for name, (share, cause) in stored(table).items():
        groups[cause if share < 100 else ""].append(name if share == 100 else f"{name} ({share}%)")
    lines = [
        f"| {cause or 'None'} | {', '.join(groups[cause])} |"
        for cause in sorted(groups, key=lambda c: -len(groups[c]))
    ]
    body = "\n".join(["| Cause of padding | Architectures, with their packed share |", "|---|---|", *lines])
    text = re.sub(
        rf"(<!-- {table} -->\n).*?(\n<!-- end -->)",
        lambda m: m[1] + body + m[2],
        PAGE.read_text(),
        flags=re.S,
    )
    if IS_ACCEPTED:
        PAGE.write_text(text)
    assert body in PAGE.read_text()
