"""Which worker a request goes to."""

from continuo.engine.orchestrator.placement import Placement

PREFIX = [bytes([i]) for i in range(20)]


def holding(**hashes):
    placement = Placement(most_running=32, most_sessions=8)
    for name, own in hashes.items():
        placement.note(name, own, capacity=100)
    return placement


def test_the_longest_prefix_wins_until_its_worker_is_overloaded():
    placement = holding(a=PREFIX[:2], b=PREFIX, c=[])
    choices = [placement.choose("worker", {"a": 0, "b": load, "c": 0}, PREFIX) for load in (0, 8, 9)]
    assert choices == ["b", "b", "a"]
    assert placement.choose("worker", {"a": 31, "b": 32}, PREFIX) == "a"  # b would queue it
    assert placement.choose("worker", {"a": 2, "c": 0}, PREFIX) == "c"  # a short hit is worth little


def test_new_prefixes_are_dealt_out_and_old_ones_are_evicted_from_their_ends():
    placement, dealt = holding(), []
    for index in range(4):
        dealt.append(placement.choose("worker", {"a": 0, "b": 0}, hashes := [bytes([index]) + own for own in PREFIX]))
        placement.note(dealt[-1], hashes, capacity=30)
    assert (dealt, placement.match("a", [b"\0" + own for own in PREFIX])) == (["a", "b", "a", "b"], 10)


def test_a_session_stays_until_its_worker_goes():
    placement = holding()
    loads = [{"a": 1, "b": 0}, {"a": 0, "b": 99}, {"a": 0}, {"a": 9, "b": 0}]
    assert [placement.choose("worker", own, [], "s") for own in loads] == ["b", "b", "a", "a"]
