"""The models and batches of `whole_jobs`, and each way of running them."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor

import inductor_nt
from inductor_nt import ops

ANSWERS = 8  # For each prompt.
_QWEN = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "num_key_value_heads": 8}
_QWEN |= {"head_dim": 128, "use_cache": False}
_SMALL = _QWEN | {"vocab_size": 151936, "tie_word_embeddings": True}  # With 28 layers, Qwen3-0.6B.
_EXPERTS = _QWEN | {
    "vocab_size": 32000,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 768,
}
_NO_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = {
    "fine-tuning": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(num_hidden_layers=28, **_SMALL)),
    "GRPO": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(num_hidden_layers=12, **_SMALL)),
    "experts": lambda: hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(num_hidden_layers=8, **_EXPERTS)),
    "embedding": lambda: hf.BertModel(hf.BertConfig(), add_pooling_layer=False).eval(),
    "contrastive": lambda: hf.BertModel(hf.BertConfig(**_NO_DROPOUT), add_pooling_layer=False),
}


class Padded(NamedTuple):
    ids: Tensor
    mask: Tensor
    is_labelled: Tensor
    answer_width: int


class Flat(NamedTuple):
    ids: Tensor
    # The rows that have a label, and those that predict them.
    labelled: Tensor
    predicting: Tensor
    options: dict[str, Any]


@functools.cache
def padded_batches(workload: str, order: str) -> list[Padded]:
    """Padded as that job's collator would."""
    generator = torch.Generator().manual_seed(1)

    def lengths(count: int, median: float, spread: float, longest: int) -> Tensor:
        return torch.empty(count).log_normal_(median, spread, generator=generator).clamp(8, longest).long()

    def filled(own: Tensor) -> Tensor:
        return torch.arange(int(own.max())) < own[:, None]

    def words(*sizes: int) -> Tensor:
        return torch.randint(1000, sizes, generator=generator)

    if workload in ("embedding", "contrastive"):
        size, count = (64, 40) if workload == "embedding" else (256, 8)
        every = lengths(size * count, 4.2, 0.7, 512)
        masks = map(filled, (every.sort().values if order == "sorted" else every).split(size))
        return [Padded(words(*mask.shape), mask.long(), mask, 0) for mask in masks]
    batches = []
    for _ in range(6):
        if workload == "GRPO":  # Two prompts, padded left, and their answers, padded right.
            prompt = filled(lengths(2, 6.3, 0.4, 1024)).flip(1)
            answer = filled(lengths(2 * ANSWERS, 4.7, 0.6, 384))
            ids = torch.cat([words(*prompt.shape).repeat_interleave(ANSWERS, 0), words(*answer.shape)], 1)
            mask = torch.cat([prompt.repeat_interleave(ANSWERS, 0), answer], 1)
            batches.append(Padded(ids, mask.long(), F.pad(answer, (prompt.shape[1], 0)), answer.shape[1]))
        else:  # The first half of each sequence is a prompt, with no labels.
            own = lengths(16 if workload == "experts" else 8, 6.0, 0.7, 1536)
            mask = filled(own)
            batches.append(
                Padded(words(*mask.shape), mask.long(), mask & (mask.cumsum(1) > own[:, None] // 2), 0)
            )
    return batches


def flattened(batch: Padded, shares_prompts: bool) -> Flat:
    """What a flattening collator does, on the host."""
    keep, lengths, options = batch.mask.bool(), batch.mask.sum(1), {}
    if shares_prompts:  # Each prompt and all its answers become one sequence.
        answer = torch.arange(len(keep))[:, None] % ANSWERS
        keep = keep & (batch.is_labelled | (answer == 0))
        lengths = keep.sum(1).view(-1, ANSWERS).sum(1)
        options["branches"] = ((answer + 1) * batch.is_labelled)[keep].int()
    rows = keep.flatten().cumsum(0).view_as(keep) - 1
    rows = rows.where(keep, rows[::ANSWERS].repeat_interleave(ANSWERS, 0)) if shares_prompts else rows
    options["position_ids"] = (batch.mask.cumsum(1) - 1)[keep][None]
    options["offsets"] = F.pad(lengths.cumsum(0), (1, 0)).int()
    return Flat(batch.ids[keep][None], rows[batch.is_labelled], rows.roll(1, 1)[batch.is_labelled], options)


def _attend(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    rows, offsets, scale = [x[0].transpose(0, 1) for x in (q, k, v)], options["offsets"], options["scaling"]
    if (branches := options.get("branches")) is not None:

        def is_ancestor(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            theirs = branches[offsets[b] + j]
            return (theirs == 0) | (theirs == branches[offsets[b] + i])

        return ops.attention(*rows, offsets, is_causal=True, mask_mod=is_ancestor, scale=scale)[None], None
    flash = torch.ops.aten._flash_attention_forward
    return flash(*rows, offsets, offsets, 2048, 2048, 0.0, module.is_causal, False, scale=scale)[0][
        None
    ], None


def attend_by_positions(module: Any, *tensors: Any, position_ids: Tensor, **options: Any) -> Any:
    """For a flat row whose positions start anew with each sequence."""
    if not hasattr(position_ids, "offsets"):
        starts = F.pad((position_ids[0] == 0).nonzero()[:, 0], (0, 1), value=position_ids.shape[1])
        position_ids.offsets = starts.int()  # type: ignore[attr-defined]
    return _attend(module, *tensors, offsets=position_ids.offsets, **options)  # type: ignore[attr-defined]


class Form:
    def __init__(self, workload: str, contender: str, device: torch.device) -> None:
        self.workload, self.contender, self.device = workload, contender, device
        torch.manual_seed(0)
        with device:
            self.model = model = MODELS[workload]().bfloat16()
        self.is_flat = contender.startswith(("flat", "by hand"))
        self.token_loss = lambda hidden, labels: F.cross_entropy(model.lm_head(hidden).float(), labels)
        if self.is_flat:
            hf.AttentionInterface.register("flat", _attend)
            model.set_attn_implementation("flat")
        if contender.startswith("by hand"):
            if contender.endswith("shared"):  # It needs our attention.
                inductor_nt.enable()
            self.token_loss = torch.compile(self.token_loss, dynamic=True)
            for layer in model.encoder.layer if workload == "embedding" else model.model.layers:
                layer.compile(dynamic=True)
        elif contender.startswith("ours"):
            inductor_nt.unpad(model, **{"padding": "zeros"} if contender.endswith("zeros") else {})

    def batches(self, order: str) -> list[Any]:
        made: list[Any] = padded_batches(self.workload, order)
        made = (
            [flattened(batch, self.contender.endswith("shared")) for batch in made] if self.is_flat else made
        )
        return torch.utils._pytree.tree_map_only(Tensor, lambda x: x.to(self.device), made)

    def fill(self, order: str) -> float:
        masks = [batch.mask for batch in padded_batches(self.workload, order)]
        return sum(int(mask.sum()) for mask in masks) / sum(mask.numel() for mask in masks)

    def step(self, batch: Any) -> Tensor:
        with torch.set_grad_enabled(self.model.training):
            if self.model.training:
                self.model.zero_grad()
            result = self._flat(*batch) if self.is_flat else self._padded(*batch)
            if self.model.training:
                result.backward()
        return result.detach()

    def _padded(self, ids: Tensor, mask: Tensor, is_labelled: Tensor, width: int) -> Tensor:
        if self.workload in ("embedding", "contrastive"):
            hidden = self.model(ids, attention_mask=mask).last_hidden_state
            pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
            if self.workload == "embedding":
                return pooled
            anchors, positives = F.normalize(pooled.float()).chunk(2)
            return F.cross_entropy(20 * anchors @ positives.T, torch.arange(len(anchors), device=ids.device))
        if self.workload != "GRPO":
            return self.model(input_ids=ids, attention_mask=mask, labels=ids.where(is_labelled, -100)).loss
        # The loss is outside the model, as in TRL.
        logits = self.model(ids, attention_mask=mask, logits_to_keep=width + 1).logits[:, :-1]
        losses = F.cross_entropy(logits.flatten(0, 1), ids[:, -width:].flatten(), reduction="none")
        return (losses * is_labelled[:, -width:].flatten()).float().sum() / is_labelled.sum()

    def _flat(self, ids: Tensor, labelled: Tensor, predicting: Tensor, options: dict[str, Any]) -> Tensor:
        if self.workload == "embedding":
            hidden = self.model(ids, token_type_ids=torch.zeros_like(ids), **options).last_hidden_state[0]
            return torch.segment_reduce(hidden, "mean", offsets=options["offsets"], unsafe=True)
        return self.token_loss(
            self.model.model(ids, **options).last_hidden_state[0, predicting], ids[0, labelled]
        )
