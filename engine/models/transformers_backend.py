"""Runs any attention-only causal model through transformers' own code, on our cache and matrix products.

The batch goes in as one packed sequence, and transformers' attention interface hands each layer's attention to us.
Only trying shows whether a model mixes tokens in some other way too, so loading compares it with a plain pass.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from continuo.configs.errors import BadInputError
from continuo.configs.limits import blocks_for
from continuo.configs.model import Attention, ModelConfig, Rope
from continuo.engine.models.layers.linear import Linear
from continuo.engine.models.layers.lora import Table
from continuo.engine.models.layers.lora_tables import AdapterEmbeddings, AdapterHeads, take_tables
from continuo.engine.models.layers.rope import rope_table
from continuo.engine.models.loader import LoadContext
from continuo.engine.models.model import ModelState
from continuo.engine.models.parallel import select_rows
from continuo.kernels.ops import Batch, KVCache

logger = logging.getLogger(__name__)

_TRIAL_TOKENS = 24
_TRIAL_SPLIT = 15  # the tokens in the first of the trial's two steps
_MAX_TRIAL_ERROR = 0.1  # rounding in 16 or 8 bits stays far below it


@dataclasses.dataclass(slots=True)
class _Pass:
    """The forward pass in progress, for the callbacks that transformers makes during it."""

    batch: Batch
    state: ModelState
    caches: Iterator[KVCache]  # one for each call of the attention, in order
    adapters: Tensor | None


class _PackedLinear(nn.Module):
    """Stands in for an `nn.Linear`, and multiplies with our kernels."""

    def __init__(self, linear: Linear, adapters: Callable[[], Tensor | None]) -> None:
        super().__init__()
        self._linear = linear
        self._adapters = adapters
        self.weight = torch.empty(0, dtype=linear.ops.dtype, device=linear.ops.device)  # models ask it for their type

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self.weight.dtype).contiguous()
        adapters = self._adapters()
        if self._linear.lora and adapters is not None and len(adapters) != len(rows):
            raise BadInputError("an adapter changes a layer that does not see each token once")
        out = self._linear(rows, adapters)
        return out.view(*x.shape[:-1], out.shape[1])


class TransformersModel:
    """A `Model` that wraps one of transformers' own, whose modules it changes in place."""

    is_recordable = False

    def __init__(self, model_config: ModelConfig, context: LoadContext, model: Any) -> None:
        self.model_config = model_config
        self.ops = context.ops
        self._model = model
        self._pass: _Pass | None = None
        self._cache_shapes: list[tuple[int, int]] = []  # the KV heads and the head size of each cache
        name = type(self._model).__name__
        trial_length = min(_TRIAL_TOKENS, model_config.max_positions)
        trial = torch.randint(model_config.vocab_size, (1, trial_length), generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            adapter_heads = self._adapt_tables(context)
        try:
            with torch.no_grad():
                self._pack_linears(context, trial, adapter_heads)
                self._switch_attention(trial.to(self.ops.device))
        except (ValueError, RuntimeError, TypeError, AttributeError, IndexError) as error:
            raise BadInputError(f"{name} cannot run on a paged cache: {error}") from error
        logger.warning("%s runs through transformers, which is the slower path", name)

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        caches = [self.ops.new_kv_cache(num_blocks, *sizes) for sizes in self._cache_shapes]
        # The model rotates its own queries and keys, so this table rotates nothing.
        identity = rope_table(Rope(), self.model_config.head_dim, max_model_len).to(self.ops.device)
        return ModelState(caches, {Rope(): identity})

    @torch.no_grad()
    def forward(self, batch: Batch, state: ModelState) -> Tensor:
        self._pass = _Pass(batch, state, iter(state.caches), state.adapter_choices(self.ops, batch))
        ids = batch.token_ids[batch.token_rows, batch.positions]
        inputs = {"input_ids": ids[None].long(), "position_ids": batch.positions[None].long(), "use_cache": False}
        try:
            if self.model_config.pooling:
                return self._as_rows(self._model.base_model(**inputs).last_hidden_state)
            return self._as_rows(self._model(**inputs, logits_to_keep=batch.sample_indices.long()).logits)
        finally:
            self._pass = None

    def _as_rows(self, x: Tensor) -> Tensor:
        return x[0].to(self.ops.dtype).contiguous()

    def _attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        assert self._pass
        _, heads, tokens, dim = query.shape
        batch = self._pass.batch
        cache = next(self._pass.caches, None)
        if cache is None:  # only in the trial pass that finds the caches' shapes
            _check_attention(module, query, value, options, self.model_config.head_dim)
            self._cache_shapes.append((key.shape[1], dim))
            return query.transpose(1, 2)
        qkv = torch.cat([query, key, value], 1)[0].transpose(0, 1).flatten(1).to(self.ops.dtype).contiguous()
        self.ops.rope_and_cache(qkv, self._pass.state.ropes[Rope()], cache, batch)
        layer_index = getattr(module, "layer_idx", None) or 0
        kind = Attention(
            scale=float(options.get("scaling") or dim**-0.5),
            window=options.get("sliding_window", self.model_config.attention(layer_index).window) or 0,
            cap=float(options.get("softcap") or 0),
        )
        return self.ops.attention(qkv, cache, batch, kind).view(1, tokens, heads, dim).to(query.dtype)

    def _adapt_tables(self, context: LoadContext) -> AdapterHeads | None:
        """Hooks the adapters' own embeddings into the model, and returns their own heads."""
        names = {module: name for name, module in self._model.named_modules()}
        embedding = self._model.get_input_embeddings()
        head = self._model.get_output_embeddings()
        if not any(adapter.has_tables([names[embedding], names[head]]) for adapter in context.adapters):
            return None
        changes, heads = take_tables(
            self.ops,
            context.adapters,
            Table([names[embedding]], embedding.weight.data),
            Table([names[head]], head.weight.data, head.bias),
            is_tied=head.weight is embedding.weight,
            rows=context.tp.rows(head.out_features),
        )
        if changes:
            scale = float(getattr(embedding, "embed_scale", 1.0))  # as PEFT finds it
            embedding.register_forward_hook(lambda _module, _ids, out: self._embed(changes, out, scale))
        return heads

    def _embed(self, changes: AdapterEmbeddings, embedded: Tensor, scale: float) -> Tensor:
        if not self._pass or self._pass.adapters is None:
            return embedded
        return changes.apply(embedded[0], self._pass.batch, self._pass.adapters, scale)[None]

    def _pack_linears(self, context: LoadContext, trial: Tensor, adapter_heads: AdapterHeads | None) -> None:
        """Replaces the linear modules that the model calls with ours. It may read the other ones' weights directly."""
        names = {module: name for name, module in self._model.named_modules() if type(module) is nn.Linear}
        called: dict[Any, None] = {}  # a set that keeps its order
        hooks = [module.register_forward_pre_hook(lambda module, _: called.setdefault(module)) for module in names]
        self._model(trial[:, :2], use_cache=False)
        for hook in hooks:
            hook.remove()
        head = self._model.get_output_embeddings()
        for module in called:
            if module is head:
                linear = _pack(context, names[module], module, context.table_bits)
                packed = _PackedLinear(dataclasses.replace(linear, adapter_heads=adapter_heads), self._sampled_adapters)
            else:
                packed = _PackedLinear(_pack(context, names[module], module, context.bits), self._adapters)
            self._model.set_submodule(names[module], packed)
            module.weight = None
        # Copies, since transformers keeps what it was given mapped from the checkpoint, which may be saved over.
        for parameter in self._model.parameters():
            parameter.data = parameter.data.to(self.ops.device, self.ops.dtype, copy=True)
        for buffer in self._model.buffers():  # in their own types, such as RoPE's float32 frequencies
            buffer.data = buffer.data.clone()
        self._model.to(self.ops.device)

    def _adapters(self) -> Tensor | None:
        return self._pass.adapters if self._pass else None

    def _sampled_adapters(self) -> Tensor | None:
        if not self._pass or self._pass.adapters is None:
            return None
        return self.ops.select_sampled(self._pass.adapters, self._pass.batch)

    def _switch_attention(self, trial: Tensor) -> None:
        """Routes the model's attention to ours, and checks the result against a plain pass over the trial tokens.

        Our pass runs in two steps, so the second must get all that it needs of the first from the cache.
        """
        if self.model_config.pooling:
            plain = self._model.base_model(trial, use_cache=False)[0]
        else:
            plain = self._model(trial, use_cache=False).logits
        self._model.set_attn_implementation("continuo")
        for module in self._model.modules():  # some models do not pass keywords down to their attention
            module.continuo_attend = self._attend

        self.forward(_trial_batch(trial, 0, 1), self.new_state(0, 1))  # with no caches yet, this finds their shapes
        if not self._cache_shapes:
            raise BadInputError("it does not use transformers' attention interface")

        length = trial.shape[1]
        split = length * _TRIAL_SPLIT // _TRIAL_TOKENS
        state = self.new_state(blocks_for(length), length)
        self.forward(_trial_batch(trial, 0, split), state)
        actual = self.forward(_trial_batch(trial, split, length), state).float()
        expected = plain[0, split:].float()
        is_close = (actual - expected).norm() <= _MAX_TRIAL_ERROR * (expected - expected.mean(0)).norm()  # NaN is not
        if not is_close:
            raise BadInputError("its tokens affect one another other than through plain attention")


def _pack(context: LoadContext, name: str, module: nn.Linear, bits: int | None) -> Linear:
    """Packs this rank's shard of a linear module, as a layer that all-gathers its outputs."""
    rows = context.tp.rows(module.out_features)
    bias = module.bias if rows is None or module.bias is None else module.bias[rows]
    matrix = context.ops.pack_matrix([select_rows(module.weight, rows)], bias, bits)
    linear = context.linear_with_lora(matrix, [([name], module.out_features)], module.in_features, rows)
    return context.with_all_gather(linear, module.out_features)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    """Runs our attention when transformers calls it. It returns no attention weights."""
    return module.continuo_attend(module, query, key, value, options | {"attention_mask": attention_mask}), None


def _check_attention(module: Any, query: Tensor, value: Tensor, options: dict[str, Any], head_dim: int) -> None:
    if not getattr(module, "is_causal", True):
        raise BadInputError("its attention is not causal")
    if {query.shape[3], value.shape[3]} != {head_dim}:
        raise BadInputError(f"its heads are not all of size {head_dim}")
    for name, option in options.items():
        if isinstance(option, Tensor) and name not in ("position_ids", "cache_position"):
            raise BadInputError(f"its attention needs {'attention sinks' if name == 's_aux' else name}")


def _trial_batch(trial: Tensor, start: int, end: int) -> Batch:
    """Returns the batch that computes these positions of the trial sequence, and samples all of them."""
    indices = torch.arange(trial.shape[1] + 1, dtype=torch.int32, device=trial.device)
    tokens = indices[: end - start]
    return Batch(
        token_rows=torch.zeros_like(tokens),
        positions=tokens + start,
        query_starts=indices[[0, end - start]],
        sample_indices=tokens,
        token_ids=trial.int(),
        block_tables=indices[None],
    )


AttentionInterface.register("continuo", _attention)
