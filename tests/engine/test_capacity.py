import os

import pytest
from msgspec.structs import replace

from continuo.configs.engine_settings import EngineSettings
from continuo.configs.errors import BadInputError
from continuo.configs.layers import CacheGroupSpec
from continuo.engine.worker.platforms import cpu
from continuo.engine.worker.platforms.capacity import Capacity, MemoryBudget, fit_capacity, wanted_capacity
from continuo.engine.worker.platforms.resources import free_memory, usable_cores
from continuo.managers.control_messages import DeviceAssignment
from support.engines import inline, random_prompt
from support.model_configs import GPT2, QWEN3_0_6B, described

MIB = 1 << 20


def test_the_whole_pool_is_usable_and_the_length_shrinks_to_it(tiny, caplog):
    with inline(tiny, kv_cache_tokens=50) as engine:
        (result,) = engine.generate(random_prompt(10), {"ignore_eos": True})
        assert engine.max_model_len == 64
        assert len(result.token_ids) == 54
        assert result.finish_reason == "length"
    assert "max_model_len is 64, not the model's 1024" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_cache_tokens": 64, "max_model_len": 65}, "65, but the KV pool holds only 64"),
        ({"max_model_len": 2000}, "at most 1024"),
        ({"kv_cache_tokens": 2**31 - 1}, "GiB is free"),
    ],
)
def test_sizes_that_cannot_be_had_are_errors(tiny, settings, message):
    with pytest.raises(BadInputError, match=message):
        inline(tiny, **settings)


@pytest.mark.parametrize(
    ("free", "length", "blocks", "fitted"),
    [(100, 8192, 50, 800), (100_000, 8192, 4096, 8192), (100_000, 131072, 8192, 131072)],
)
def test_the_default_pool_on_a_cpu(monkeypatch, free, length, blocks, fitted):
    monkeypatch.setattr(cpu, "free_memory", lambda: free * MIB)
    settings = EngineSettings(model="m")
    budget = cpu.CpuPlatform(settings, described(QWEN3_0_6B), DeviceAssignment()).kv_cache_budget(None)
    wanted = wanted_capacity(settings, replace(described(GPT2), max_positions=length), 512)
    capacity = fit_capacity(settings, wanted, [MIB], budget)
    assert capacity.num_blocks == blocks
    assert capacity.max_model_len == fitted


def test_weights_beyond_free_memory_are_refused_before_loading(tiny, monkeypatch):
    monkeypatch.setattr(cpu, "free_memory", lambda: 1000)
    with pytest.raises(BadInputError, match=r"the weights need .* 16-bit --dtype or --quantization"):
        inline(tiny)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/cpu.max": "150000 100000",
            "sys/fs/cgroup/pod/memory.max": "1000",
            "sys/fs/cgroup/pod/memory.current": "700",
            "sys/fs/cgroup/pod/memory.stat": "anon 500\ninactive_file 200",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": "700",
            "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_are_respected(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert usable_cores(tmp_path) == 1
    assert free_memory(tmp_path) == 500


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_affinity_is_respected():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("free_gib", "given", "slots", "rows"),
    [(200, {}, 128, 64), (200, {"kv_cache_tokens": 640_000}, 250, 125), (16, {}, 25, 12), (1, {}, 4, 2)],
)
def test_large_states_get_the_memory_that_the_machine_has(free_gib, given, slots, rows):
    state = CacheGroupSpec("state")
    budget = MemoryBudget(free_gib << 30, free_gib << 29, 4 << 30, "")
    wanted = Capacity(1, 4096, 256, 256, {state: 1})
    capacity = fit_capacity(EngineSettings(model="m", **given), wanted, [1 << 20, 160 << 20], budget)
    assert capacity.other_groups[state] == slots
    assert capacity.num_rows == min(rows, capacity.num_blocks)
    assert capacity.num_blocks >= 2048 or free_gib == 1
