"""The diffusion plugins' stages, called in this process: their weights, and prompts of any length."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker
from safetensors.torch import load_file, save_file

from continuo.engine.plugins.diffusion import StableDiffusion, Wan
from continuo.managers.prompt_pieces import prompt_pieces
from continuo.plugins import DiffusionRequest, Picture, Stage
from support import pipelines

STAGES = ["text_encoder", "denoiser", "vae_decoder"]
PLUGINS = {"stable_diffusion": StableDiffusion, "wan": Wan}
FRAMES = {"stable_diffusion": None, "wan": 5}
FITTING_WORDS = {"stable_diffusion": 75, "wan": 255}  # of one letter

pytestmark = [pytest.mark.filterwarnings("ignore::DeprecationWarning")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipelines")
    for name in PLUGINS:
        getattr(pipelines, name)().save_pretrained(folder / name)
    return folder


def load(name, folder, stages=STAGES):
    return [PLUGINS[name](Stage(stage, 0), str(folder), threads=torch.get_num_threads()) for stage in stages]


def pixels(name, stages, prompt="a", **options):
    request = DiffusionRequest(prompt=prompt, seed=1, size=(16, 16), frames=FRAMES[name], steps=2, **options)
    replies = []
    tensors = {}
    for stage in stages:
        call = stage.run(request, tensors)
        try:
            while True:
                replies.append(next(call))
        except StopIteration as end:
            tensors = end.value
    return b"".join(reply.rgb for reply in replies if isinstance(reply, Picture))


@pytest.mark.parametrize("name", PLUGINS)
@pytest.mark.parametrize("field", ["prompt", "negative_prompt"])
def test_the_end_of_a_long_prompt_counts(folder, name, field):
    stages = load(name, folder / name)
    start = "a " * (FITTING_WORDS[name] + 5)
    assert pixels(name, stages, **{field: start + "b c " * 30}) != pixels(name, stages, **{field: start + "x y " * 30})


def test_a_long_prompt_is_its_pieces_embeddings_in_a_row(folder, tmp_path):
    whole = pipelines.saved(pipelines.stable_diffusion, tmp_path)
    pieces = ["a " * 75, "b c"]
    embeddings = whole.encode_prompt(pieces, "cpu", 1, True, negative_prompt=["d", ""])
    positive, negative = (both.reshape(1, 2 * 77, -1) for both in embeddings)
    options = {"width": 16, "height": 16, "num_inference_steps": 2, "generator": torch.Generator().manual_seed(1)}
    (wanted,) = whole(prompt_embeds=positive, negative_prompt_embeds=negative, **options).images
    stages = load("stable_diffusion", folder / "stable_diffusion")
    assert pixels("stable_diffusion", stages, "".join(pieces), negative_prompt="d") == wanted.tobytes()


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("", [""]),
        (" a b", [" a b"]),
        ("ab cd efg h", ["ab cd", "efg h"]),
        ("abc defg", ["abc", "defg"]),
        ("abcdefghijkl m", ["abcde", "fghij", "kl m"]),
    ],
)
def test_pieces_fit_and_lose_nothing(text, pieces):
    assert prompt_pieces(text, len, 5) == pieces


@pytest.mark.parametrize("name", PLUGINS)
def test_saving_over_a_pipeline_changes_no_pixel(folder, name, tmp_path):
    stages = load(name, copy := shutil.copytree(folder / name, tmp_path / name))
    before = pixels(name, stages)
    for path in copy.rglob("*.safetensors"):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert pixels(name, stages) == before
    if (maps := Path("/proc/self/maps")).exists():
        assert str(copy) not in maps.read_text()


@pytest.mark.parametrize(
    ("name", "stage", "part"),
    [
        ("stable_diffusion", "text_encoder", "text_encoder"),
        ("stable_diffusion", "denoiser", "unet"),
        ("stable_diffusion", "vae_decoder", "vae"),
        ("wan", "denoiser", "transformer"),
    ],
)
@pytest.mark.parametrize("is_absent", [True, False])
def test_a_missing_or_misshapen_tensor_is_refused(folder, tmp_path, name, stage, part, is_absent):
    (path,) = (shutil.copytree(folder / name, tmp_path / name) / part).glob("*.safetensors")
    tensors = load_file(folder / path.relative_to(tmp_path))
    del tensors[lost := max(tensors)]
    save_file(tensors if is_absent else tensors | {lost: torch.zeros(3, 1)}, path, {"format": "pt"})
    with pytest.raises(ValueError, match=f"{part} (lacks 1 of its tensors|cannot be loaded)"):
        load(name, tmp_path / name, [stage])


def test_a_safety_checker_is_loaded_and_runs(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.CLIPConfig(text_config=sizes, vision_config=sizes | {"image_size": 32}, projection_dim=8)
    checker = StableDiffusionSafetyChecker(config)
    checker.concept_embeds_weights.data.fill_(-2)  # so that it objects to everything
    pipeline = pipelines.stable_diffusion()
    extractor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    pipeline.register_modules(safety_checker=checker, feature_extractor=extractor)
    pipeline.save_pretrained(tmp_path)
    image = np.frombuffer(pixels("stable_diffusion", load("stable_diffusion", tmp_path)), np.uint8)
    assert image.size == 16 * 16 * 3
    assert image.max() == 0
