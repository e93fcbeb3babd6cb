"""What sliding windows hold, and where state layers can resume. test_scheduler.py checks them in every mix."""

import pytest

from continuo.configs.limits import blocks_for
from support.scheduling import STATE, Harness, expected_output, hashes_of, window

CHAT = [token % 1000 for token in range(4000)]


def hybrid(num_states=16, **options):
    return Harness(num_blocks=1000, groups={STATE: num_states}, **options)


def held(harness):
    return [group.pool.num_blocks - group.pool.num_free for group in harness.scheduler.kv_cache.groups]


@pytest.mark.parametrize("overlap", [False, True])
def test_with_five_windowed_layers_in_six_a_long_sequence_holds_under_35_percent(overlap):
    harness = Harness(num_blocks=600, overlap=overlap, groups={window(1024): 600})
    harness.add(range(7960), max_tokens=40)
    most = 0
    while harness.scheduler.has_work:
        harness.step()
        full, windowed = held(harness)
        most = max(most, full + 5 * windowed)
    assert blocks_for(8000) < most <= 0.35 * 6 * blocks_for(8000)


def test_a_window_needs_only_its_own_blocks_for_a_hit():
    harness = Harness(budget=16, groups={window(20): 6})
    harness.hit(range(200))
    assert harness.hit(range(200)) == 192
    assert harness.hit([*range(50), 7]) == 0  # the full group still has these, but the window's pool has moved on


@pytest.mark.parametrize("reply_length", [5, 300, pytest.param(700, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kept", ["the reply", "the prompt", "all but the prompt's last tokens"])
def test_a_second_turn_computes_its_new_tokens_and_at_most_256_more(reply_length, kept):
    harness = hybrid(num_states=8)
    harness.add(CHAT, max_tokens=reply_length)
    harness.finish()
    shared = {"the reply": CHAT + harness.outputs[0], "the prompt": CHAT}.get(kept, CHAT[:-20])
    before = harness.runner.computed
    harness.hit(shared + [1001] * 30)
    assert harness.runner.computed - before <= 30 + 256


@pytest.mark.parametrize("length", [48, 50])
def test_choices_and_repeats_resume_at_the_prompts_last_block(length):
    harness = hybrid()
    harness.add(range(length), n=3)
    harness.finish()
    assert [harness.cached[index] for index in range(3)] == [0, (length - 1) // 16 * 16, (length - 1) // 16 * 16]
    assert harness.hit([*range(length), 7]) == 48


@pytest.mark.parametrize("overlap", [False, True])
def test_a_shared_prefix_gets_a_snapshot_where_requests_branch(overlap):
    harness = hybrid(overlap=overlap)
    for first in range(6):
        harness.add([*range(900), *[1000 + first] * 100], max_tokens=1)
    harness.finish()
    assert [harness.cached[index] for index in range(6)] == [0, 768, 896, 896, 896, 896]


def test_a_long_prompt_evicts_few_snapshots_of_others():
    harness = hybrid(num_states=10)
    chats = [[first] * 40 for first in range(1, 5)]
    for chat in chats:
        harness.hit(chat)
    harness.hit(range(100, 9000))
    assert [harness.hit(chat) for chat in chats] == [32] * 4


@pytest.mark.parametrize("wrong_every", [3, 1000])
def test_a_snapshot_among_drafts_is_kept_only_if_they_were_right(wrong_every):
    harness = hybrid(wrong_every=wrong_every)
    request = harness.add(range(200), max_tokens=100)
    harness.finish()
    assert harness.stats.accepted_drafts
    assert harness.outputs[0] == expected_output(request, request.choices[0])
    assert harness.hit([*range(200), *harness.outputs[0]]) == 256


def test_a_transfer_moves_a_window_and_one_snapshot():
    harness = Harness(groups={window(20): 64, STATE: 8})
    kv_cache = harness.scheduler.kv_cache
    harness.hit(range(100))
    pinned = kv_cache.pin_cached(hashes_of(range(100)))
    assert list(map(len, pinned)) == [6, 2, 1]
    imported = kv_cache.allocate_for_import(hashes_of(range(1, 101)), keep_free=0)
    assert list(map(len, imported.blocks)) == [6, 2, 1]
    kv_cache.unpin(pinned)
    kv_cache.unpin(imported.blocks)
    assert held(harness) == [0, 0, 0]
