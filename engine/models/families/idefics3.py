"""Idefics3 and SmolVLM, which put a SigLIP vision tower in front of another family's text model."""

from continuo.configs.fates import refused
from continuo.engine.models.families.base import WeightNames, Wrapper
from continuo.engine.models.families.keys import EVERY_MODEL, TRAINING_ONLY, WRAPPER, honoured

_KEYS = WRAPPER | honoured("vision_config", "image_token_id", "scale_factor", "_pad_token_id")
TOWER_KEYS = {
    **EVERY_MODEL,
    **honoured("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    **honoured("image_size", "patch_size", "hidden_act", "layer_norm_eps"),
    "attention_dropout": TRAINING_ONLY,
    "num_channels": refused("images must have three", unless=(3,)),
}

TOWER_NAMES = WeightNames(
    roots=("model.vision_model.",),
    layers="encoder.layers",
    embedding="embeddings.patch_embedding",
    positions="embeddings.position_embedding",
    outer_norm="post_layernorm",
    attention_norm="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.out_proj",
    mlp_norm="layer_norm2",
    mlp_in=("mlp.fc1",),
    mlp_out="mlp.fc2",
    norm="layer",
)

FAMILIES = {
    "idefics3": Wrapper(_KEYS, takes_images=True),
    "smolvlm": Wrapper(_KEYS, takes_images=True),
}
