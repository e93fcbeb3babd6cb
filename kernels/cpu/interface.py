"""The structs of the C interface. Each mirrors the one of its name in native/, which explains the fields."""

import ctypes
from ctypes import c_char, c_float, c_int32, c_int64, c_void_p
from typing import Any

HostCall = ctypes.CFUNCTYPE(None, c_int32)
SideCall = ctypes.CFUNCTYPE(None)


def _struct(name: str, **fields: Any) -> type[ctypes.Structure]:
    # With no slots, ctypes would take a misspelled field as a new attribute.
    return type(name, (ctypes.Structure,), {"_fields_": tuple(fields.items()), "__slots__": ()})


FormatName = _struct("FormatName", text=c_char * 16)
PieceArgs = _struct("PieceArgs", panels=c_void_p, bias=c_void_p, outputs=c_int32, inputs=c_int32, format=c_int32, node=c_int32)
MatrixArgs = _struct("MatrixArgs", pieces=c_void_p, num_pieces=c_int32, outputs=c_int32, inputs=c_int32)
Source = _struct(
    "Source",
    rows=c_void_p,
    dtype=c_int32,
    importance=c_void_p,
    codes=c_void_p,
    scales=c_void_p,
    offsets=c_void_p,
    block_scales=c_void_p,
    block_offsets=c_void_p,
)
CacheArgs = _struct("CacheArgs", data=c_void_p, kv_heads=c_int32, head_dim=c_int32, latent_dim=c_int32, dtype=c_int32)
ActivationArgs = _struct("ActivationArgs", function=c_int32, is_gated=c_int32, limit=c_float, alpha=c_float)
RoutingArgs = _struct(
    "RoutingArgs",
    top_k=c_int32,
    renormalizes=c_int32,
    is_sigmoid=c_int32,
    num_groups=c_int32,
    top_groups=c_int32,
    scale=c_float,
    eps=c_float,
)
RopeArgs = _struct(
    "RopeArgs",
    x=c_void_p,
    query_heads=c_int32,
    key_heads=c_int32,
    value_heads=c_int32,
    head_dim=c_int32,
    table=c_void_p,
    table_rows=c_void_p,
    pairs=c_int32,
    query_scales=c_void_p,
    norm_weights=c_void_p,
    norm_rows=c_int32,
    norm_eps=c_float,
)
Attention = _struct(
    "Attention",
    scale=c_float,
    window=c_int32,
    cap=c_float,
    is_causal=c_int32,
    sinks=c_void_p,
    relative_bias=c_void_p,
    visible_ends=c_void_p,
    bias_reach=c_int32,
)
Batch = _struct(
    "Batch",
    token_rows=c_void_p,
    positions=c_void_p,
    query_starts=c_void_p,
    sample_indices=c_void_p,
    token_ids=c_void_p,
    block_tables=c_void_p,
    token_ids_stride=c_int64,
    block_tables_stride=c_int64,
    state_slots=c_void_p,
)
SamplingTables = _struct(
    "SamplingTables",
    rows=c_void_p,
    bias_ids=c_void_p,
    bias_values=c_void_p,
    stop_ids=c_void_p,
    mask_indices=c_void_p,
    masks=c_void_p,
    bias_stride=c_int64,
    stop_stride=c_int64,
    mask_stride=c_int64,
)
SampleArgs = _struct(
    "SampleArgs", logits=c_void_p, rows=c_int32, vocab_size=c_int32, tables=SamplingTables, batch=Batch, out=c_void_p
)

# The ops that a program can hold. `continuo_NAME(program, arguments)` appends one.
OP_ARGUMENTS = {
    "embed": _struct("EmbedArgs", table=MatrixArgs, batch=Batch, scale=c_float, out=c_void_p),
    "gather_rows": _struct(
        "GatherRowsArgs", table=c_void_p, indices=c_void_p, width=c_int32, keeps_skipped=c_int32, out=c_void_p
    ),
    "linear": _struct(
        "LinearArgs", extent=c_int32, x=c_void_p, matrix=MatrixArgs, activation=ActivationArgs, out=c_void_p
    ),
    "linear_by_head": _struct(
        "LinearByHeadArgs", extent=c_int32, x=c_void_p, matrices=c_void_p, heads=c_int32, out=c_void_p
    ),
    "gate": _struct(
        "GateArgs",
        extent=c_int32,
        x=c_void_p,
        gates=c_void_p,
        width=c_int32,
        gates_width=c_int32,
        function=c_int32,
        out=c_void_p,
    ),
    "add": _struct("AddArgs", extent=c_int32, x=c_void_p, y=c_void_p, scale=c_void_p, width=c_int32, out=c_void_p),
    "concat": _struct(
        "ConcatArgs", extent=c_int32, x=c_void_p, y=c_void_p, heads=c_int32, x_dim=c_int32, y_dim=c_int32, out=c_void_p
    ),
    "activate": _struct(
        "ActivateArgs", extent=c_int32, x=c_void_p, width=c_int32, activation=ActivationArgs, out=c_void_p
    ),
    "norm": _struct(
        "NormArgs",
        extent=c_int32,
        x=c_void_p,
        update=c_void_p,
        scale=c_float,
        weight=c_void_p,
        bias=c_void_p,
        eps=c_float,
        width=c_int32,
        groups=c_int32,
        out=c_void_p,
    ),
    "topk_router": _struct(
        "TopkRouterArgs",
        extent=c_int32,
        x=c_void_p,
        experts=c_int32,
        routing=RoutingArgs,
        bias=c_void_p,
        scales=c_void_p,
        out=c_void_p,
    ),
    "grouped_mlp": _struct(
        "GroupedMlpArgs",
        extent=c_int32,
        x=c_void_p,
        choices=c_void_p,
        choices_per_row=c_int32,
        first=c_void_p,
        second=c_void_p,
        group_size=c_int32,
        activation=ActivationArgs,
        adds_to_out=c_int32,
        out=c_void_p,
    ),
    "on_host": _struct("OnHostArgs", extent=c_int32, work=HostCall),
    "soft_cap": _struct("SoftCapArgs", extent=c_int32, x=c_void_p, width=c_int32, cap=c_float),
    "select_sampled": _struct("SelectSampledArgs", x=c_void_p, batch=Batch, width=c_int32, out=c_void_p),
    "rope_and_cache": _struct("RopeAndCacheArgs", rope=RopeArgs, cache=CacheArgs, batch=Batch),
    "attention": _struct(
        "AttentionArgs",
        queries=c_void_p,
        query_stride=c_int32,
        heads=c_int32,
        cache=CacheArgs,
        kind=Attention,
        batch=Batch,
        out=c_void_p,
    ),
    "convolve": _struct(
        "ConvolveArgs",
        x=c_void_p,
        weights=c_void_p,
        bias=c_void_p,
        taps=c_int32,
        width=c_int32,
        function=c_int32,
        states=c_void_p,
        batch=Batch,
        out=c_void_p,
    ),
    "recur": _struct(
        "RecurArgs",
        qkv=c_void_p,
        steps=c_void_p,
        heads=c_int32,
        key_heads=c_int32,
        key_dim=c_int32,
        value_dim=c_int32,
        decay_rates=c_void_p,
        step_bias=c_void_p,
        skips=c_void_p,
        states=c_void_p,
        batch=Batch,
        out=c_void_p,
    ),
}
