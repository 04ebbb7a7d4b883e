import random
from collections import Counter

import msgspec
import pytest

from gateway.kv_events import index as index_module
from gateway.kv_events.events import UnreadableBatch, read_batch
from gateway.kv_events.index import BlockIndex
from gateway.kv_events.keys import SLICE_TOKENS, prompt_keys
from tests.gateway.kv_events.batches import (
    CAPTURED,
    CLEARED,
    SIZE,
    batch,
    feed,
    hashes,
    held,
    prompt,
    removed,
    stored,
)

A, B = prompt(1, 4), prompt(2, 4)


@pytest.fixture
def index():
    index = BlockIndex()
    index.reset(complete=True)
    return index


async def test_real_vllms_blocks_are_found_only_under_their_own_adapter_and_salt():
    events = [event for payload in CAPTURED for event in read_batch(payload)]
    tokens, owners = [*events[0].token_ids, 0], [(None, None), ("a", None), (None, "salty")]
    for event, owner in zip((events[0], *events[2:]), owners, strict=True):
        index = BlockIndex()
        index.reset(complete=True)
        list(index.apply(event))
        for other in (*owners, ("a", "salty"), (None, "a"), (None, "other")):
            assert index.held_blocks(await prompt_keys(tokens, 128, *other)) == (2 if other == owner else 0)


async def test_real_vllms_later_blocks_follow_their_parent(index):
    first, later = (event for payload in CAPTURED[:2] for event in read_batch(payload))
    list(index.apply(first)), list(index.apply(later))
    tokens, blocks = first.token_ids + later.token_ids, len(first.block_hashes + later.block_hashes)
    assert index.held_blocks(await prompt_keys([*tokens, 0], 128, None, None)) == blocks
    assert index.held_blocks(await prompt_keys(tokens, 128, None, None)) == blocks - 1  # the last token


def test_a_match_ends_at_the_first_block_that_is_gone(index):
    feed(index, stored(A), removed(A[: 3 * SIZE], 2))
    assert (held(index, A), held(index, B), held(index, A[SIZE:])) == (2, 0, 0)


def test_a_block_is_held_until_its_last_copy_is_removed(index):
    feed(index, stored(A), stored(A, 3), stored(A, 3))
    for blocks in (4, 4, 3, 3):
        feed(index, removed(A, 3))
        assert held(index, A) == blocks


def test_a_report_of_reused_blocks_is_not_another_copy(index):
    feed(index, stored(A), stored(A[: 2 * SIZE]), removed(A))
    assert (held(index, A), len(index)) == (0, 0)


def test_blocks_with_an_image_do_not_match_the_same_tokens(index):
    feed(index, stored(A, extra_keys=[None, [["image", 0]], None, None]))
    assert (held(index, A), index.complete) == (1, True)


@pytest.mark.parametrize("elsewhere", [{"medium": "CPU"}, {"medium": "STORAGE"}, {"group_idx": 1}])
def test_other_tiers_and_groups_neither_add_nor_remove(index, elsewhere):
    feed(index, stored(A), stored(B, **elsewhere), removed(A, **elsewhere))
    assert (held(index, A), held(index, B), index.hybrid) == (4, 0, False)


def test_of_a_hybrid_model_the_full_attention_group_is_followed(index):
    feed(index, stored(B, kv_cache_spec_kind="sliding_window"), stored(A, group_idx=1), removed(A))
    assert (held(index, A), held(index, B), index.hybrid) == (4, 0, True)


def test_parts_of_blocks_are_left_out(index):
    part = stored(B[:SIZE], token_ids=B[:2], block_size=2)
    feed(index, part, stored(A), part)
    assert (index.block_size, len(index), held(index, A)) == (SIZE, 4, 4)


@pytest.mark.parametrize("hash_of", [int, lambda block: block.to_bytes(32)])
def test_older_versions_write_arrays_and_may_hash_to_bytes(index, hash_of):
    blocks = list(map(hash_of, hashes(A)))
    feed(index, ["BlockStored", blocks, None, A, SIZE, None, "GPU", None, [None] * 4])
    feed(index, ["BlockRemoved", blocks[3:], "GPU"])
    assert held(index, A) == 3
    feed(index, ["AllBlocksCleared"])
    assert held(index, A) == 0


def test_events_that_do_not_tell_of_salts_claim_nothing(index):
    feed(index, ["BlockStored", hashes(A), None, A, SIZE, None, "GPU"])
    assert (held(index, A), index.hides_salts) == (None, True)


@pytest.mark.parametrize("event", [stored(B, 2), stored(B, token_ids=B[1:]), stored(B, extra_keys=[None])])
def test_blocks_that_cannot_be_named_make_absence_unknown(index, event):
    feed(index, stored(A), event)
    assert (held(index, A), held(index, B)) == (4, None)
    feed(index, CLEARED)
    assert (held(index, A), held(index, B)) == (0, 0)


def test_an_index_is_complete_again_once_the_cache_has_been_refilled_with_known_blocks():
    index = BlockIndex()
    index.capacity_tokens = 2 * len(A)
    feed(index, stored(A), stored(prompt(9, 2), 1), stored(B))
    assert not index.complete
    feed(index, stored(prompt(3, 4)))
    assert index.complete


def test_an_index_over_its_limit_starts_again(index, monkeypatch):
    monkeypatch.setattr(index_module, "MAX_BLOCKS", 7)
    feed(index, stored(A), stored(B))
    assert (len(index), held(index, A), held(index, B)) == (4, None, 4)


async def test_a_long_prompt_is_stored_in_slices(index):
    tokens, blocks = list(range(3 * SLICE_TOKENS)), 3 * SLICE_TOKENS // SIZE
    event = stored(A, token_ids=tokens, block_hashes=list(range(blocks)), extra_keys=[None] * blocks)
    assert list(index.apply(next(read_batch(batch(event))))) == [blocks // 3] * 3
    assert index.held_blocks(await prompt_keys([*tokens, 0], SIZE, None, None)) == blocks


@pytest.mark.parametrize(
    "payload",
    [
        b"",
        batch(stored(A))[:-9],
        batch({"type": "BlocksMoved"}),
        batch(stored(A, token_ids=["a"])),
        batch(removed(A, block_hashes=[b"x" * 65])),
        batch(*[None] * (2**17 + 1)),
        batch(stored(A, extra_keys=[msgspec.Raw(b"\x91" * 100_000 + b"\xc0")])),
    ],
    ids=range(7),
)
def test_garbage_is_unreadable(payload):
    with pytest.raises(UnreadableBatch):
        list(read_batch(payload))


@pytest.mark.parametrize("seed", range(5))
def test_an_index_that_answers_is_right_whatever_gaps_it_has_had(index, seed):
    """The cache is a small LRU that evicts a prompt's end first, as vLLM's does."""
    chance, cache, answers = random.Random(seed), {}, Counter()
    prompts = [prompt(root, 2) + prompt(tail, 3) for root in range(6) for tail in range(3)]
    for _ in range(200):
        tokens = chance.choice(prompts)
        blocks = hashes(tokens)
        hits = sum(block in cache for block in blocks)
        for block in reversed(blocks):
            cache[block] = cache.pop(block, None)
        evicted = list(cache)[:-20]
        cache = dict.fromkeys(list(cache)[-20:])
        if chance.random() < 0.03:
            index.reset(complete=False)
        else:
            feed(index, removed([], block_hashes=evicted), stored(tokens, hits))
        for other in prompts:
            answer = held(index, other)
            answers[answer is None] += 1
            assert answer in (None, sum(block in cache for block in hashes(other)))
    assert answers[True] and answers[False]
