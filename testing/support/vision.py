"""A tiny random Idefics3, pictures, and transformers as the oracle for both."""

import base64
import io

import numpy as np
import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from support.checkpoints import make_checkpoint

TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {% for part in m.content %}"
    "{% if part.type == 'image' %}<image>{% else %}{{ part.text }}{% endif %}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)


def make_vision_checkpoint(folder, dtype=torch.float32, **text):
    """Saves a tiny random Idefics3, and returns its processor. A tile has 32 pixels a side, 16 patches and 4 tokens."""
    tokenizer = AutoTokenizer.from_pretrained(make_checkpoint(folder, template=TEMPLATE, **text))
    tokenizer.add_special_tokens({"pad_token": "<unk>"})
    images = Idefics3ImageProcessorPil(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    processor = Idefics3Processor(images, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    tower = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 32, "patch_size": 8, "initializer_range": 0.15}
    parts = {"text_config": AutoConfig.from_pretrained(folder).to_dict(), "vision_config": tower}
    config = AutoConfig.for_model("idefics3", image_token_id=processor.image_token_id, pad_token_id=0, **parts)
    model = AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data += (0.2 if parameter.ndim == 1 else 0.05) * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(folder)
    processor.save_pretrained(folder)
    return processor


def picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(image, form="PNG", **options):
    image.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def ask(*contents):
    """Returns a conversation with one user's message, of texts and PIL images."""
    parts = [
        {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": item}
        for item in contents
    ]
    return [{"role": "user", "content": parts}]


@torch.no_grad()
def largest_error(oracle, processor, messages, result):
    images = [part["image"] for message in messages for part in message["content"] if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=text, images=images or None, add_special_tokens=False, return_tensors="pt")
    assert inputs.pop("input_ids")[0].tolist() == result.prompt_token_ids
    ids = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
    del inputs["attention_mask"]
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:  # the reply is text
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(result.token_ids) - 1))
    logits = oracle(input_ids=ids, **inputs, logits_to_keep=len(result.token_ids), use_cache=False).logits
    steps = zip(result.logprobs, logits[0].float().log_softmax(-1), strict=True)
    return max(abs(entry.logprob - wanted[token].item()) for step, wanted in steps for token, entry in step.items())
