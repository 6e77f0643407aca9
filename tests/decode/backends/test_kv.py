"""How the store of keys and values grows."""

from valuetree.decode.backends.kv import KVCache


def test_the_store_passes_its_limit_only_for_slots_in_use():
    cache = KVCache()
    for positions in (700, 980, 2000):
        cache.reserve(positions, most=1000)
        assert min(positions, 1000) <= cache.capacity <= 1000
    slots = {cache.take(None) for _ in range(1001)}
    assert len(slots) <= cache.capacity < 1050


def test_taking_slots_keeps_to_the_limit_too():
    cache = KVCache()
    cache.reserve(900, most=1000)
    for _ in range(950):
        cache.take(None)
    assert cache.capacity == 1000
