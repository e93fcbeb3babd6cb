"""What some settings mean, once they are read."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from continuo.configs.settings import EngineSettings

Stage = Literal["worker", "encode", "prefill", "decode"]  # a plain worker does it all


def stage_sizes(settings: "EngineSettings") -> dict[Stage, int]:
    """How many workers each stage starts with. Replicas multiply them all."""
    sizes: dict[Stage, int] = {"encode": settings.encode_workers, "worker": 1}
    if settings.prefill_workers or settings.decode_workers:
        sizes |= {"worker": 0, "prefill": settings.prefill_workers or 1, "decode": settings.decode_workers or 1}
    return {stage: size * settings.data_parallel_size for stage, size in sizes.items() if size}


def adapter_paths(settings: "EngineSettings") -> dict[str, str]:
    """By name, in the order that numbers them."""
    given, paths = settings.lora_modules or (), dict[str, str]()
    entries = [given] if isinstance(given, str) else given
    for name, path in given.items() if isinstance(given, dict) else (own.partition("=")[::2] for own in entries):
        if not (name and path):
            raise ValueError(f"each of --lora-modules must be NAME=PATH, not {name or path!r}")
        if name in (*paths, settings.served_model_name or settings.model):
            raise ValueError(f"--lora-modules has the name {name!r}, which another adapter or the model has already")
        paths[name] = path
    return paths


def media_domains(settings: "EngineSettings") -> frozenset[str]:
    given = settings.allowed_media_domains or ()
    hosts = frozenset((given if isinstance(given, str) else " ".join(given)).replace(",", " ").lower().split())
    for host in hosts:
        if "/" in host or "*" in host or host.count(":") == 1:
            raise ValueError(f"--allowed-media-domains takes whole host names such as example.com, not {host!r}")
    return hosts
