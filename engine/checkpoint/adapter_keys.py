"""The fate of each key in a LoRA's adapter_config.json. Any that is not listed here is refused by name."""

from continuo.configs.fates import HONOURED, no_effect, refused

MERGE_ADVICE = "merge the adapter into its model, with PEFT's merge_and_unload"
_IN_TENSORS = no_effect("the stored tensors show it")
_TRAINING_ONLY = no_effect("only training reads it")
_PROVENANCE = no_effect("it records where the file came from")
_OFF: tuple[object, ...] = (False, {}, [])

LORA = {
    **dict.fromkeys(["peft_type", "lora_alpha", "alpha_pattern", "use_rslora"], HONOURED),
    **dict.fromkeys(["target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"], HONOURED),
    **dict.fromkeys(
        ["target_parameters", "modules_to_save", "trainable_token_indices", "ensure_weight_tying"], HONOURED
    ),
    **dict.fromkeys(["r", "rank_pattern", "bias", "task_type", "fan_in_fan_out"], _IN_TENSORS),
    **dict.fromkeys(["modules_to_tie", "target_modules_to_tie"], _IN_TENSORS),
    **dict.fromkeys(["auto_mapping", "peft_version", "base_model_name_or_path", "revision"], _PROVENANCE),
    **dict.fromkeys(["inference_mode", "lora_dropout", "runtime_config", "merge_weights"], _TRAINING_ONLY),
    **dict.fromkeys(["unsloth_training_method", "unsloth_load_in_4bit"], _TRAINING_ONLY),
    **dict.fromkeys(["lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"], _TRAINING_ONLY),  # ms-swift's
    **dict.fromkeys(["megatron_config", "megatron_core", "velora_config", "monteclora_config"], _TRAINING_ONLY),
    **dict.fromkeys(
        ["loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"],
        no_effect("it has options for one value of init_lora_weights"),
    ),
    "qalora_group_size": no_effect("it is an option of use_qalora"),
    "init_lora_weights": refused(
        "this way to start changes the base model; have PEFT convert the adapter to a plain LoRA",
        unless=(True, False, "gaussian", "eva", "orthogonal", "mica", "nora"),
    ),
    **dict.fromkeys(["use_dora", "lora_bias", "use_bdlora", "kasa_config"], refused(MERGE_ADVICE, unless=_OFF)),
    **dict.fromkeys(
        ["use_qalora", "alora_invocation_tokens", "layer_replication", "arrow_config"], refused(unless=_OFF)
    ),
}
UNLISTED = refused("its meaning is not known. If it changes no answer, remove it", unless=_OFF)
