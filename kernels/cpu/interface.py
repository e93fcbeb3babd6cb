"""The structs of the C interface. Each mirrors the one of its name in native/interface.h, which explains the fields."""

import ctypes
from ctypes import c_float, c_int32, c_int64, c_void_p
from typing import Any

HostCall = ctypes.CFUNCTYPE(None, c_int32)


def _struct(name: str, **fields: Any) -> type[ctypes.Structure]:
    # With no slots, ctypes would take a misspelled field as a new attribute.
    return type(name, (ctypes.Structure,), {"_fields_": tuple(fields.items()), "__slots__": ()})


MatrixArgs = _struct("MatrixArgs", panels=c_void_p, bias=c_void_p, outputs=c_int32, inputs=c_int32, dtype=c_int32)
CacheArgs = _struct("CacheArgs", data=c_void_p, kv_heads=c_int32, head_dim=c_int32, dtype=c_int32)
ActivationArgs = _struct("ActivationArgs", function=c_int32, is_gated=c_int32)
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
        out=c_void_p,
    ),
    "topk_router": _struct(
        "TopkRouterArgs", extent=c_int32, x=c_void_p, experts=c_int32, count=c_int32, renormalizes=c_int32, out=c_void_p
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
    "rope_and_cache": _struct(
        "RopeAndCacheArgs",
        qkv=c_void_p,
        rope=c_void_p,
        rope_rows=c_void_p,
        cache=CacheArgs,
        heads=c_int32,
        batch=Batch,
        norm_weights=c_void_p,
        norm_eps=c_float,
    ),
    "attention": _struct(
        "AttentionArgs",
        qkv=c_void_p,
        cache=CacheArgs,
        heads=c_int32,
        scale=c_float,
        window=c_int32,
        cap=c_float,
        is_causal=c_int32,
        batch=Batch,
        out=c_void_p,
    ),
}
