import os

import pytest

from continuo.configs.settings import Settings
from continuo.engine.worker.capacity import Capacity, plan_capacity
from continuo.engine.worker.resources import free_memory, usable_cores
from support.engines import inline, random_prompt

MIB = 1 << 20


def test_the_whole_pool_is_usable_and_the_length_shrinks_to_it(tiny, caplog):
    with inline(tiny, kv_cache_tokens=50) as engine:
        (result,) = engine.generate(random_prompt(10), {"ignore_eos": True})
        assert (engine.max_model_len, len(result.token_ids), result.finish_reason) == (64, 54, "length")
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
    with pytest.raises(ValueError, match=message):
        inline(tiny, **settings)


def test_the_default_pool_leaves_half_of_free_memory():
    assert plan_capacity(Settings(model="m"), 8192, MIB, 100 * MIB) == Capacity(50, 800)
    assert plan_capacity(Settings(model="m"), 8192, MIB, 100_000 * MIB) == Capacity(4096, 8192)
    assert plan_capacity(Settings(model="m"), 131072, MIB, 100_000 * MIB) == Capacity(8192, 131072)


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
    assert (usable_cores(tmp_path), free_memory(tmp_path)) == (1, 500)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_affinity_is_respected():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
