"""Tiny diffusers pipelines with random weights."""

import string

import diffusers
import torch
import transformers


def stable_diffusion():
    torch.manual_seed(0)
    pieces = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(letter + end for letter in string.ascii_lowercase for end in ("", "</w>")),
    ]
    tokenizer = transformers.CLIPTokenizer({piece: at for at, piece in enumerate(pieces)}, [], model_max_length=77)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    text = transformers.CLIPTextConfig(vocab_size=len(pieces), bos_token_id=0, eos_token_id=1, **sizes)
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    return diffusers.StableDiffusionPipeline(
        tokenizer=tokenizer,
        text_encoder=transformers.CLIPTextModel(text),
        unet=diffusers.UNet2DConditionModel(
            sample_size=16,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=2,
            **blocks,
        ),
        vae=diffusers.AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **blocks
        ),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),  # it draws noise at every step
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def wan():
    torch.manual_seed(0)
    pieces = [(piece, 0.0) for piece in ("<pad>", "</s>", "<unk>", "\u2581", *string.ascii_lowercase)]
    text = transformers.UMT5Config(vocab_size=len(pieces), d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "freq_dim": 16, "ffn_dim": 32, "num_layers": 1}
    return diffusers.WanPipeline(
        tokenizer=transformers.T5Tokenizer(pieces, extra_ids=0),
        text_encoder=transformers.UMT5EncoderModel(text),
        transformer=diffusers.WanTransformer3DModel(text_dim=16, rope_max_seq_len=64, **sizes),
        vae=diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
    )


def saved(build, folder):
    """Saves a pipeline, and returns it as diffusers loads it from the folder."""
    build().save_pretrained(folder)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
