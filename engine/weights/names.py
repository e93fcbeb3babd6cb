"""One spelling for each weight. A checkpoint and the model that transformers makes of it often have two."""

import re

from torch import Tensor

BUFFERS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias", ".position_ids")  # that older versions saved
_RESPELLINGS = [
    (re.compile(pattern), spelling)
    for pattern, spelling in {
        # What torch.compile, FSDP and activation checkpointing add around any module, and DDP around the model.
        r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module)\.": "",
        r"^((module|model|text_model|language_model|transformer|bert|roberta)\.)+": "",
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.mlp\.router(\.layer)?\.": ".mlp.gate.",
        r"\.mlp\.input_linear\.weight$": ".mlp.experts.gate_up_proj",
        r"\.mlp\.output_linear\.weight$": ".mlp.experts.down_proj",
        r"(experts\.\d+)\.w1\.": r"\1.gate_proj.",
        r"(experts\.\d+)\.w3\.": r"\1.up_proj.",
        r"(experts\.\d+)\.w2\.": r"\1.down_proj.",
        r"\.gamma$": ".weight",
        r"\.beta$": ".bias",
    }.items()
]
_LAYER = re.compile(r"(?:layers|h|encoder\.layer|decoder\.layers|gpt_neox\.layers)\.(\d+)\.")


def plain_name(name: str) -> str:
    for pattern, spelling in _RESPELLINGS:
        name = pattern.sub(spelling, name)
    return name


def layer_of(name: str) -> int | None:
    """Finds the index of the text model's layer that a tensor or a module is in."""
    found = _LAYER.match(plain_name(name))
    return int(found[1]) if found else None


def pieces(name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Views of a tensor, by plain name: each expert's matrices if it is a stack of them, or else itself."""
    stem, _, last = (name := plain_name(name)).rpartition(".")
    if (
        not stem.endswith(".experts")
        or last not in ("gate_up_proj", "down_proj")
        or tensor.ndim != 3
        or not len(tensor)
    ):
        return {name: tensor}
    kinds = ["down_proj"] if last == "down_proj" else ["gate_proj", "up_proj"]
    return {
        f"{stem}.{index}.{kind}.weight": matrix
        for index, expert in enumerate(tensor)
        for kind, matrix in zip(kinds, expert.tensor_split(len(kinds)), strict=True)
    }
