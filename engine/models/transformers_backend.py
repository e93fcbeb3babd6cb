"""Runs any attention-only causal model through transformers' own code, on our cache and matrix products.

The batch goes in as one packed sequence, and transformers' attention interface hands each layer's attention to us.
Only trying shows whether a model mixes tokens in some other way too, so loading compares it with a plain pass.
"""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from continuo.configs.limits import blocks_for
from continuo.configs.model import Attention, ModelConfig, Rope
from continuo.engine.models.adapter_tables import AdapterEmbeddings, AdapterHeads, take_tables
from continuo.engine.models.layers.lora import Table
from continuo.engine.models.layers.rope import rope_table
from continuo.engine.models.loader import TABLE_BITS, Linear, LoadContext
from continuo.engine.models.model import ModelState
from continuo.engine.models.tensor_fates import check_unused
from continuo.engine.models.weights import Weights, select_rows
from continuo.kernels.ops import Batch, KVCache

logger = logging.getLogger(__name__)

_TRIAL_TOKENS, _TRIAL_CUT = 24, 15
_MOST_TRIAL_ERROR = 0.1  # rounding in 16 or 8 bits stays far below it


@dataclasses.dataclass(slots=True)
class _Pass:
    batch: Batch
    state: ModelState
    caches: Iterator[KVCache]  # one for each call of the attention, in order
    adapters: Tensor | None


class _PackedLinear(nn.Module):
    def __init__(self, linear: Linear, adapters: Callable[[], Tensor | None]) -> None:
        super().__init__()
        self._linear, self._adapters = linear, adapters
        self.weight = torch.empty(0, dtype=linear.ops.dtype, device=linear.ops.device)  # models ask it for their type

    def forward(self, x: Tensor) -> Tensor:
        rows, adapters = x.reshape(-1, x.shape[-1]).to(self.weight.dtype).contiguous(), self._adapters()
        if self._linear.updates and adapters is not None and len(adapters) != len(rows):
            raise ValueError("an adapter changes a layer that does not see each token once")
        out = self._linear(rows, adapters)
        return out.view(*x.shape[:-1], out.shape[1])


class TransformersModel:
    is_recordable = False

    def __init__(self, shape: ModelConfig, source: LoadContext, folder: Path, dtype: torch.dtype) -> None:
        self.shape, self.ops = shape, source.ops
        self._model = load_plain(shape, source.weights, folder, dtype)
        self._pass: _Pass | None = None
        self._cache_shapes: list[tuple[int, int]] = []
        name = type(self._model).__name__
        trial = torch.randint(
            shape.vocab_size, (1, min(_TRIAL_TOKENS, shape.max_positions)), generator=torch.Generator().manual_seed(0)
        )
        with torch.no_grad():
            heads = self._adapt_tables(source)
        try:
            with torch.no_grad():
                self._pack_linears(source, trial, heads)
                self._switch_attention(trial.to(self.ops.device))
        except (ValueError, RuntimeError, TypeError, AttributeError, IndexError) as error:
            raise ValueError(f"{name} cannot run on a paged cache: {error}") from error
        logger.warning("%s runs through transformers, which is the slower path", name)

    def new_state(self, num_blocks: int, max_model_len: int) -> ModelState:
        caches = [self.ops.new_kv_cache(num_blocks, *sizes) for sizes in self._cache_shapes]
        # The model has rotated its queries and keys already.
        return ModelState(caches, {Rope(): rope_table(Rope(), self.shape.head_dim, max_model_len).to(self.ops.device)})

    @torch.no_grad()
    def forward(self, batch: Batch, state: ModelState) -> Tensor:
        self._pass = _Pass(batch, state, iter(state.caches), state.adapter_choices(self.ops, batch))
        ids, positions = batch.token_ids[batch.token_rows, batch.positions][None].long(), batch.positions[None].long()
        inputs = {"input_ids": ids, "position_ids": positions, "use_cache": False}
        try:
            if self.shape.pooling:
                return self._as_rows(self._model.base_model(**inputs).last_hidden_state)
            return self._as_rows(self._model(**inputs, logits_to_keep=batch.sample_indices.long()).logits)
        finally:
            self._pass = None

    def _as_rows(self, x: Tensor) -> Tensor:
        return x[0].to(self.ops.dtype).contiguous()

    def _attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
        assert self._pass
        (_, heads, tokens, dim), batch = query.shape, self._pass.batch
        if (cache := next(self._pass.caches, None)) is None:  # only in the first trial
            _check_attention(module, query, value, options, self.shape.head_dim)
            self._cache_shapes.append((key.shape[1], dim))
            return query.transpose(1, 2)
        qkv = torch.cat([query, key, value], 1)[0].transpose(0, 1).flatten(1).to(self.ops.dtype).contiguous()
        self.ops.rope_and_cache(qkv, self._pass.state.ropes[Rope()], cache, batch)
        window = options.get("sliding_window", self.shape.attention(getattr(module, "layer_idx", None) or 0).window)
        kind = Attention(float(options.get("scaling") or dim**-0.5), window or 0, float(options.get("softcap") or 0))
        return self.ops.attention(qkv, cache, batch, kind).view(1, tokens, heads, dim).to(query.dtype)

    def _adapt_tables(self, source: LoadContext) -> AdapterHeads | None:
        """Hooks the adapters' own embeddings into the model, and returns their own heads."""
        names = {module: name for name, module in self._model.named_modules()}
        embedding, head = self._model.get_input_embeddings(), self._model.get_output_embeddings()
        if not any(adapter.has_tables([names[embedding], names[head]]) for adapter in source.adapters):
            return None
        changes, heads = take_tables(
            self.ops,
            source.adapters,
            Table([names[embedding]], embedding.weight.data),
            Table([names[head]], head.weight.data, head.bias),
            is_tied=head.weight is embedding.weight,
            rows=source.shards.rows(head.out_features),
        )
        if changes:
            scale = float(getattr(embedding, "embed_scale", 1.0))  # as PEFT finds it
            embedding.register_forward_hook(lambda _module, _ids, out: self._embed(changes, out, scale))
        return heads

    def _embed(self, changes: AdapterEmbeddings, embedded: Tensor, scale: float) -> Tensor:
        if not self._pass or self._pass.adapters is None:
            return embedded
        return changes.apply(embedded[0], self._pass.batch, self._pass.adapters, scale)[None]

    def _pack_linears(self, source: LoadContext, trial: Tensor, heads: AdapterHeads | None) -> None:
        """Only those that the model calls: it may read others' weights itself."""
        linears = {own: name for name, own in self._model.named_modules() if type(own) is nn.Linear}
        called: dict[Any, None] = {}
        hooks = [own.register_forward_pre_hook(lambda module, _: called.setdefault(module)) for own in linears]
        self._model(trial[:, :2], use_cache=False)
        for hook in hooks:
            hook.remove()
        head = self._model.get_output_embeddings()
        for own in called:
            rows, bits = (
                source.shards.rows(own.out_features),
                source.bits and (TABLE_BITS if own is head else source.bits),
            )
            bias = own.bias if rows is None or own.bias is None else own.bias[rows]
            matrix = self.ops.pack_matrix([select_rows(own.weight, rows)], bias, bits)
            linear = source.adapted(matrix, [([linears[own]], own.out_features)], own.in_features, rows)
            linear = source.joined(dataclasses.replace(linear, heads=heads if own is head else None), own.out_features)
            self._model.set_submodule(
                linears[own], _PackedLinear(linear, self._sampled_adapters if own is head else self._adapters)
            )
            own.weight = None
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
        """The trial's second part must get all that it needs of the first from the cache."""
        plain = (
            self._model.base_model(trial, use_cache=False)[0]
            if self.shape.pooling
            else self._model(trial, use_cache=False).logits
        )
        self._model.set_attn_implementation("continuo")
        for module in self._model.modules():  # some models do not pass keywords down to their attention
            module.continuo_attend = self._attend
        length, cut = trial.shape[1], trial.shape[1] * _TRIAL_CUT // _TRIAL_TOKENS
        self.forward(_trial_batch(trial, 0, 1), self.new_state(0, 1))
        if not self._cache_shapes:
            raise ValueError("it does not use transformers' attention interface")
        state = self.new_state(blocks_for(length), length)
        self.forward(_trial_batch(trial, 0, cut), state)
        ours, expected = self.forward(_trial_batch(trial, cut, length), state).float(), plain[0, cut:].float()
        if not (ours - expected).norm() <= _MOST_TRIAL_ERROR * (expected - expected.mean(0)).norm():
            raise ValueError("its tokens affect one another other than through plain attention")


def load_plain(shape: ModelConfig, weights: Weights, folder: Path, dtype: torch.dtype) -> Any:
    """transformers' own model, with any updates. Only the config is read from `folder`."""
    model, first_names = _load(shape, weights.stored_tensors(), folder, dtype), dict[int, str]()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if (first := first_names.setdefault(id(tensor), name)) != name:
            weights.tie(name, first, *tensor.shape)
    for name, tensor in model.state_dict().items():
        weights.overwrite(name, tensor)
    return model


def _load(shape: ModelConfig, tensors: dict[str, Tensor] | None, folder: Path, dtype: torch.dtype) -> Any:
    """With no tensors, the weights are random."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    options = {"dtype": dtype, "attn_implementation": "eager"}
    build: Any = AutoModelForCausalLM.from_config
    if tensors is None:
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return build(config, **options).eval()
    try:
        with torch.device("meta"):
            outline = build(config, trust_remote_code=False)  # it has the class, and the part of the config for it
        # Given the folder, transformers would pass over the index, and apply any adapter there to every request.
        model, found = type(outline).from_pretrained(
            None, config=outline.config, state_dict=tensors, output_loading_info=True, **options
        )
    except Exception as error:  # it raises many types
        raise ValueError(f"transformers cannot load the weights in {folder}: {error}") from error
    if missing := found["missing_keys"]:
        raise ValueError(f"the weight {min(missing)} is missing from {folder}")
    check_unused(found["unexpected_keys"], shape)
    return model.eval()


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any) -> Any:
    return module.continuo_attend(module, query, key, value, options | {"attention_mask": attention_mask}), None


def _check_attention(module: Any, query: Tensor, value: Tensor, options: dict[str, Any], head_dim: int) -> None:
    if not getattr(module, "is_causal", True):
        raise ValueError("its attention is not causal")
    if {query.shape[3], value.shape[3]} != {head_dim}:
        raise ValueError(f"its heads are not all of size {head_dim}")
    for name, given in options.items():
        if isinstance(given, Tensor) and name not in ("position_ids", "cache_position"):
            raise ValueError(f"its attention needs {'attention sinks' if name == 's_aux' else name}")


def _trial_batch(trial: Tensor, start: int, end: int) -> Batch:
    counting = torch.arange(trial.shape[1] + 1, dtype=torch.int32, device=trial.device)
    each, ends = counting[: end - start], counting[[0, end - start]]
    return Batch(each * 0, each + start, ends, each, trial.int(), counting[None])


AttentionInterface.register("continuo", _attention)
