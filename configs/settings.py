"""Every setting, once. Flags, keywords and config files are all derived from `EngineSettings`."""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec

from continuo.configs.access import check_access
from continuo.configs.config_file import open_config
from continuo.configs.derived import adapter_paths, media_domains, stage_sizes
from continuo.configs.errors import unknown_name
from continuo.configs.numbers import refuse_grouped_digits
from continuo.configs.speculation import SpeculativeConfig

Count = Annotated[int, msgspec.Meta(ge=1, le=2**31 - 1)]
Workers = Annotated[int, msgspec.Meta(ge=0, le=1024)]
Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e9)]


def _about(
    text: str, *aliases: str, negated: str | None = None, server: bool = False, several: bool = False
) -> msgspec.Meta:
    extra = {"aliases": aliases, "negated": negated, "server": server, "several": several}
    return msgspec.Meta(description=text, extra=extra)


class EngineSettings(msgspec.Struct, frozen=True, kw_only=True):
    model: Annotated[str, _about("A Hugging Face Hub name or a folder.", "model_path")]
    revision: Annotated[str | None, _about("The Hub branch, tag or commit.")] = None
    trust_remote_code: Annotated[bool, _about("Let the checkpoint's own Python code build its tokenizer.")] = False
    chat_template: Annotated[str | None, _about("A Jinja chat template, or a file that holds one.")] = None
    allow_control_tokens: Annotated[
        bool, _about("Let the text of user and tool messages spell control tokens, such as <|im_end|>.")
    ] = False
    tool_call_parser: Annotated[
        Literal["auto", "hermes", "qwen", "qwen25", "llama3_json", "llama3", "mistral", "granite"],
        _about("How the model writes tool calls; auto goes by its template."),
    ] = "auto"
    reasoning_parser: Annotated[
        Literal["auto", "none", "qwen3", "deepseek_r1", "deepseek-r1", "mistral"],
        _about("How the model marks its reasoning; auto goes by its template."),
    ] = "auto"
    skip_tokenizer_init: Annotated[bool, _about("Load no tokenizer: prompts and outputs are token ids.")] = False
    load_format: Annotated[
        Literal["auto", "safetensors", "dummy"], _about("dummy makes up random weights, for benchmarks.")
    ] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], _about("auto takes the first visible GPU, if any.")] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16", "float", "half"],
        _about("The weights' type; auto keeps the stored one. Only float32 has a 32-bit KV cache."),
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "awq", "gptq", "fp8", "compressed-tensors"] | None,
        _about("int8 and int4 round the weights as they load. The others only confirm what a checkpoint is."),
    ] = None
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        _about("pooling makes a generating model embed; auto goes by its files."),
    ] = "auto"
    is_embedding: Annotated[bool, _about("SGLang's way to say --runner pooling.")] = False
    model_impl: Annotated[
        Literal["auto", "transformers"], _about("transformers runs its own code even for a family on the fast path.")
    ] = "auto"
    generation_config: Annotated[
        Literal["auto", "vllm"], _about("vllm takes only the EOS ids from the model's generation_config.json.")
    ] = "auto"
    lora_modules: Annotated[
        str | tuple[str, ...] | dict[str, str] | None,
        _about("LoRA adapters, each as NAME=PATH. A request chooses one by its model.", "lora_paths", several=True),
    ] = None
    allowed_media_domains: Annotated[
        str | tuple[str, ...] | None, _about("Hosts that images may be fetched from. Default: none.", several=True)
    ] = None
    max_image_pixels: Annotated[Count, _about("The most pixels in one image.")] = 50_000_000
    speculative_config: Annotated[
        SpeculativeConfig | None,
        _about('Draft tokens ahead, as JSON: {"method": "ngram"} or {"method": "draft_model", "model": NAME}.'),
    ] = None
    max_model_len: Annotated[
        Count | None,
        _about("The most tokens in a prompt and its output. Default: the model's, if it fits.", "context_length"),
    ] = None
    kv_cache_tokens: Annotated[
        Count | None,
        _about("The KV pool's size, rounded up to whole blocks. Default: from free memory.", "max_total_tokens"),
    ] = None
    max_num_seqs: Annotated[Count, _about("The most sequences that run at once.", "max_running_requests")] = 256
    max_num_batched_tokens: Annotated[
        Count | None,
        _about("The most tokens in a step. Default: 256 on a CPU, 8192 on a GPU.", "chunked_prefill_size"),
    ] = None
    gpu_memory_utilization: Annotated[
        float, msgspec.Meta(gt=0, le=1), _about("The share of the GPU's memory to use.", "mem_fraction_static")
    ] = 0.9
    enforce_eager: Annotated[bool, _about("Do not use CUDA graphs.", "disable_cuda_graph")] = False
    deterministic: Annotated[
        bool,
        _about("On a GPU too, give a request the same bits in any batch.", "enable_deterministic_inference"),
    ] = False
    async_scheduling: Annotated[
        bool | None,
        _about("Schedule each step while the last one runs. Default: on a GPU.", negated="disable_overlap_schedule"),
    ] = None
    enable_prefix_caching: Annotated[
        bool, _about("Reuse the KV blocks of prefixes seen before.", negated="disable_radix_cache")
    ] = True
    threads: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=1024)] | None,
        _about("Compute threads. Default: the cores that this process may use."),
    ] = None
    kernels: Annotated[
        Literal["auto", "avx512vnni", "avx512", "avx2", "neon", "portable", "triton", "reference"],
        _about("Which kernels run the model; auto takes the fastest that the device has."),
    ] = "auto"
    tensor_parallel_size: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=256)] | None,
        _about("The ranks that share the model. Default: 1, or under spmd the group's size.", "tp", "tp_size"),
    ] = None
    data_parallel_size: Annotated[
        Annotated[int, msgspec.Meta(ge=1, le=1024)], _about("Replicas behind the one front.", "dp", "dp_size")
    ] = 1
    encode_workers: Annotated[Workers, _about("Workers that only encode images.")] = 0
    prefill_workers: Annotated[Workers, _about("Workers that only read prompts.")] = 0
    decode_workers: Annotated[Workers, _about("Workers that take sequences over from those.")] = 0
    transfer_timeout: Annotated[
        float,
        msgspec.Meta(gt=0, le=1e6),
        _about("Seconds that a transfer between stages may stall, before its tensors are computed again."),
    ] = 10.0
    distributed_executor_backend: Annotated[
        Literal["mp", "ray"], _about("mp runs the workers on this machine, and ray on a Ray cluster.")
    ] = "mp"
    placement_timeout: Annotated[Seconds, _about("Seconds to wait for Ray to find room for a worker.")] = 300.0
    orchestrator: Annotated[
        Literal["processes", "inline", "spmd"],
        _about("inline runs everything in one process, for debugging; spmd does that on each of torchrun's ranks."),
    ] = "processes"
    enable_return_routed_experts: Annotated[bool, _about("Let requests ask for each token's experts.")] = False
    session_timeout: Annotated[Seconds, _about("Seconds after which an idle session ends; 0 is never.")] = 1800.0
    max_sessions: Annotated[Count, _about("The most sessions that may be open.")] = 4096
    staging_dir: Annotated[
        str | None, _about("Where updated weights are kept, such as /dev/shm. Default: the temporary folder.")
    ] = None
    ray_address: Annotated[
        str | None, _about("The Ray cluster to join, if this process has joined none. Default: $RAY_ADDRESS.")
    ] = None
    watchdog_timeout: Annotated[
        Seconds, _about("Seconds without progress after which a child process is replaced; 0 waits for ever.")
    ] = 20.0
    max_restarts: Annotated[
        int, msgspec.Meta(ge=0, le=2**31 - 1), _about("Restarts in a row, with no token between, before giving up.")
    ] = 8
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _about("The least level to log.")] = "info"
    log_stats_interval: Annotated[
        Seconds, _about("Seconds between status lines in a busy server's log; 0 writes none.", server=True)
    ] = 10.0
    metrics_prefix: Annotated[
        str,
        msgspec.Meta(pattern=r"^[a-zA-Z_][a-zA-Z0-9_]*\Z"),
        _about("What metrics' names begin with; vllm suits dashboards made for vLLM.", server=True),
    ] = "continuo"
    response_store_bytes: Annotated[
        int,
        msgspec.Meta(ge=0, le=2**62),
        _about("Memory for the stored replies of /v1/responses; 0 stores none.", server=True),
    ] = 256 << 20
    ray_object_timeout: Annotated[
        Seconds, _about("Seconds for which a reply's Ray object can be fetched.", server=True)
    ] = 600.0
    enable_admin: Annotated[bool, _about("Serve the routes that change the engine.", server=True)] = False
    host: Annotated[str, _about("The address to listen on.", server=True)] = "127.0.0.1"
    port: Annotated[int, msgspec.Meta(ge=0, le=65535), _about("The port; 0 picks a free one.", server=True)] = 8000
    grpc_port: Annotated[
        Annotated[int, msgspec.Meta(ge=0, le=65535)] | None,
        _about("A port for gRPC; 0 picks a free one. Default: none.", server=True),
    ] = None
    max_audio_seconds: Annotated[Seconds, _about("The longest audio to transcribe at once.", server=True)] = 3600.0
    video_store_bytes: Annotated[
        int, msgspec.Meta(ge=1, le=2**62), _about("Memory for finished videos; the oldest go first.", server=True)
    ] = 1 << 30
    served_model_name: Annotated[str | None, _about("The model's name in the API. Default: MODEL.", server=True)] = None
    api_key: Annotated[
        str | None,
        _about("The key that every route but /health needs. Default: $CONTINUO_API_KEY or $VLLM_API_KEY.", server=True),
    ] = None
    ssl_certfile: Annotated[str | None, _about("A PEM certificate chain, which turns TLS on.", server=True)] = None
    ssl_keyfile: Annotated[str | None, _about("Its private key, if that is in another file.", server=True)] = None
    allowed_origins: Annotated[
        str | tuple[str, ...] | None, _about("Origins that browsers may call from, with commas, or *.", server=True)
    ] = None
    allowed_hosts: Annotated[
        str | tuple[str, ...] | None,
        _about("Public names that a server with no key answers to, with commas, or *.", server=True),
    ] = None
    max_queued_requests: Annotated[
        int,
        msgspec.Meta(ge=0, le=2**31 - 1),
        _about("Outputs that may wait beyond --max-num-seqs; more get a 429.", server=True),
    ] = 4096
    max_body_bytes: Annotated[Count, _about("The largest request body.", server=True)] = 32 << 20
    shutdown_timeout: Annotated[
        Seconds, _about("Seconds that open requests get to finish, after SIGTERM or Ctrl-C.", server=True)
    ] = 25.0


class SettingInfo(msgspec.Struct, frozen=True):
    name: str
    type: Any
    default: Any
    help: str
    aliases: tuple[str, ...]
    negated: str | None  # another name for a switch, with the opposite meaning
    server: bool  # only `continuo serve` uses it
    several: bool  # its flag takes one value or more

    @property
    def plain_types(self) -> tuple[Any, ...]:
        """The types that it takes, without their constraints."""
        bare = get_args(self.type)[0]
        return tuple(get_args(kind)[0] if get_args(kind) else kind for kind in get_args(bare) or [bare])

    @property
    def is_switch(self) -> bool:
        return bool in self.plain_types


def _describe(field: msgspec.structs.FieldInfo) -> SettingInfo:
    about = get_args(field.type)[-1]
    return SettingInfo(field.name, field.type, field.default, about.description, **about.extra)


SETTINGS = {field.name: _describe(field) for field in msgspec.structs.fields(EngineSettings)}
_BY_ANY_NAME = {name: info for info in SETTINGS.values() for name in (info.name, *info.aliases, info.negated) if name}


def load_settings(values: Mapping[str, Any]) -> EngineSettings:
    """Builds settings from keywords or flags. They override the file named by `config`, if there is one."""
    values = dict(values)
    merged: dict[str, Any] = {}
    if config := open_config(values.pop("config", None)):
        if "models" in config.values:
            raise ValueError(f"{config.path} lists several models, which only `continuo serve` can host")
        try:
            merged = checked_settings(config.values)
        except ValueError as error:
            raise ValueError(f"{config.path}: {error}") from None
    merged |= checked_settings(values)
    if not merged.get("model"):
        raise ValueError("no model was given: name a Hugging Face Hub model or a folder")
    settings = EngineSettings(**merged)
    if settings.is_embedding and settings.runner == "generate":
        raise ValueError("--is-embedding contradicts --runner generate")
    if settings.orchestrator == "inline" and (settings.tensor_parallel_size or 1) > 1:
        raise ValueError("--orchestrator inline has one process, so it has one rank; under torchrun, use spmd")
    if settings.orchestrator != "processes" and (
        stage_sizes(settings) != {"worker": 1} or settings.distributed_executor_backend == "ray"
    ):
        raise ValueError(f"--orchestrator {settings.orchestrator} has no child process for replicas, stages or Ray")
    adapter_paths(settings), media_domains(settings)  # so that a mistake shows before anything loads
    check_access(settings)
    return settings


def checked_settings(values: Mapping[str, Any]) -> dict[str, Any]:
    checked: dict[str, Any] = {}
    for spelling, given in values.items():
        name = str(spelling).replace("-", "_")
        info = _BY_ANY_NAME.get(name.removeprefix("no_"))
        if info is None or (name.startswith("no_") and not info.is_switch):
            raise ValueError(_unknown_setting(str(spelling)))
        if given is None:
            continue
        value = _convert(spelling, given, info)
        if (name.removeprefix("no_") == info.negated) != name.startswith("no_"):
            value = not value
        if checked.setdefault(info.name, value) != value:
            both = "" if info.name == "api_key" else f", as {checked[info.name]!r} and as {value!r}"
            raise ValueError(f"{info.name} is given twice{both}")
    return checked


def _unknown_setting(spelling: str) -> str:
    """What follows a name is left out, since it may be a key."""
    name, *rest = re.split(r"[\s:=]", spelling, maxsplit=1)
    if rest:
        return f"unknown setting that begins {name!r}; a name ends with a colon and a space"
    return unknown_name("setting", name, SETTINGS)


def _convert(spelling: str, value: Any, info: SettingInfo) -> Any:
    if {int, float} & set(info.plain_types):
        refuse_grouped_digits(spelling, value, info.type)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif hasattr(value, "item"):  # a numpy scalar
        value = value.item()
    elif isinstance(value, str) and int in info.plain_types:
        value = value.replace("_", "")
    elif info.several and isinstance(value, Mapping):
        value = {name: os.fspath(own) if isinstance(own, os.PathLike) else own for name, own in value.items()}
    elif info.name == "dtype":
        value = str(value).removeprefix("torch.")
    try:
        if SpeculativeConfig in info.plain_types and not isinstance(value, SpeculativeConfig):
            value = json.loads(value if isinstance(value, str) else json.dumps(value, default=os.fspath))
        return msgspec.convert(value, info.type, strict=False)  # not strict: flags arrive as text
    except (json.JSONDecodeError, TypeError) as error:
        raise ValueError(f"{spelling} cannot be {value!r}: it must be a JSON object ({error})") from None
    except msgspec.ValidationError as error:
        choices = choices_of(info)
        reason = f"choose from {', '.join(choices)}" if choices else str(error)
        if "got `" in reason and int in info.plain_types:
            reason = "it must be a whole number"
        shown = "that" if info.name == "api_key" else repr(value)
        raise ValueError(f"{spelling} cannot be {shown}: {reason}") from None


def choices_of(info: SettingInfo) -> tuple[str, ...]:
    bare = get_args(info.type)[0]
    return tuple(choice for kind in (bare, *get_args(bare)) for choice in get_args(kind) if isinstance(choice, str))
