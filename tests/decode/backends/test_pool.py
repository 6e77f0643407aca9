"""How the pool grows, and which slots it hands out."""

import numpy as np

from valuetree.decode.backends.pool import PADDING, Pool


def test_it_passes_its_limit_only_for_slots_in_use():
    pool = Pool()
    for positions in (700, 980, 2000):
        pool.reserve(positions, most=1000)
        assert min(positions, 1000) < pool.capacity <= 1001
    slots = {slot for _ in range(1001) for slot in pool.take(1)}
    assert len(slots - {PADDING}) == 1001 < pool.capacity < 1050


def test_taking_slots_keeps_to_the_limit_too():
    pool = Pool()
    pool.reserve(900, most=1000)
    for _ in range(950):
        pool.take(1)
    assert pool.capacity == 1001


def test_a_shared_start_is_freed_with_its_last_prompt():
    pool = Pool()
    first = pool.new_block(300)
    second = pool.new_block(320, known=first.slots[:200])
    assert pool.positions == 420
    del first
    assert pool.positions == 320
    assert np.array_equal(pool.paths(second.slots[-1:], 320)[0], second.slots[::-1])
    del second
    assert pool.positions == 0
