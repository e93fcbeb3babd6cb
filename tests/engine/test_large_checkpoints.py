"""A checkpoint is read a part at a time, with a progress bar."""

import logging
import re
import sys
from pathlib import Path

import pytest
import torch

from continuo.engine.weights import reader, source
from support.checkpoints import make_checkpoint
from support.engines import inline


def mapped_bytes(folder):
    """Returns how much of the folder's weights is resident in this process."""
    mappings = re.findall(
        r"^\S+-\S+ (.*)\n(?:.*\n)*?Rss: +(\d+) kB", Path("/proc/self/smaps").read_text(), re.MULTILINE
    )
    return sum(int(size) << 10 for name, size in mappings if str(folder) in name)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("shard_size", ["1GB", "8MB"])
def test_what_has_been_read_does_not_stay_in_memory(tmp_path, shard_size):
    make_checkpoint(tmp_path, shard_size=shard_size, hidden_size=192, intermediate_size=1024, num_hidden_layers=24)
    resident = []
    with source.SafetensorsWeights(tmp_path, None) as weights:
        for name in sorted(weights.unread):
            tensor = weights.raw(name)
            assert torch.isfinite(tensor).all()
            if "down_proj" in name:
                resident.append(mapped_bytes(tmp_path))
    assert 0 < max(resident) < 0.15 * weights.num_bytes


@pytest.mark.parametrize("log_level", ["info", "warning"])
def test_a_slow_load_shows_a_bar_unless_the_log_is_quiet(tiny, monkeypatch, capsys, caplog, log_level):
    monkeypatch.setattr(reader, "_BAR_DELAY_S", 0)
    with caplog.at_level(getattr(logging, log_level.upper()), "continuo"), inline(tiny, log_level=log_level):
        shown = capsys.readouterr().err
    assert bool(re.search(r"Loading weights: +(99|100)%", shown)) == (log_level == "info")
