"""Tiny models of `transformers` with random weights."""

import torch
import transformers as hf

from .oracle import make_mask

SIZES = {
    "vocab_size": 100,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "initializer_range": 0.2,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
_TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "bert": {},
    "roberta": {},
    "distilbert": {"hidden_dim": 48},
    "albert": {"embedding_size": 16},
    "mpnet": {},
    "modernbert": {"local_attention": 4, "num_hidden_layers": 2, "cls_token_id": 0, "sep_token_id": 2},
    "t5": {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "decoder_start_token_id": 1},
    "gpt2": {},
    "llama": _GROUPED,
    "qwen3": _GROUPED,
    "mistral": _GROUPED | {"sliding_window": 4},
    "gemma2": _GROUPED | _TWO_KINDS | {"sliding_window": 4, "attn_logit_softcapping": 2.0},
    "gemma3_text": _GROUPED | _TWO_KINDS | {"sliding_window": 4},
}


def build(family, head="", attention=None, **changes):
    config = hf.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | changes)
    options = {"attn_implementation": attention} if attention else {}
    return getattr(hf, f"AutoModel{head}").from_config(config, **options).eval()


def batch(side, head="", **shape):
    mask = make_mask(side, **shape)
    ids = torch.randint(3, 100, mask.shape).where(mask.bool(), 1)
    inputs = {"input_ids": ids, "attention_mask": mask}
    if head == "ForSequenceClassification":
        inputs["labels"] = torch.randint(2, mask.shape[:1])
    elif head == "ForTokenClassification":
        inputs["labels"] = torch.randint(2, mask.shape).where(mask.bool(), -100)
    elif head in ("ForMaskedLM", "ForCausalLM"):
        inputs["labels"] = ids.where(mask.bool(), -100)
    return inputs


def real(mask, by_sequence=("loss", "pooler_output")):
    """Picks the real positions of each output that has them, and all of the others."""

    def pick(output):
        tensors = {name: x for name, x in output.items() if isinstance(x, torch.Tensor)}
        return [
            x if name in by_sequence or x.shape[:2] != mask.shape else x[mask.bool()]
            for name, x in tensors.items()
        ]

    return pick
