// Happens-before: whether an earlier access is ordered before what the running thread does now.
//
// Within a block, barriers order. Between blocks there must be a chain: a fence, an atomic or volatile write, a
// read of it, and another fence. Chains are kept as a graph that only grows, so handing knowledge on is one integer
// copy.
#pragma once
#include "base.h"

constexpr u32 NEVER = ~0u;  // the time of a copy that has not been waited for

struct Access {
    u32 who;   // block * block_threads + thread
    u32 time;  // 0: there was none
    u32 line : 24;
    Kind kind : 8;
};

// A fence, with what its thread knew; or, with no thread, the union of two.
struct Link {
    u32 time, who, block_synced, warp_synced;
    bool is_fence, device_wide;
    Knowledge first, second;
    u32 visit;
};

static List<Link> links;  // links[0] is "nothing"
static List<Knowledge> to_visit;
static u32 visits;

static u32 running_who() { return block->index * block_threads + thread->index; }

static Knowledge join(Knowledge a, Knowledge b) {
    if (a == b || !b || links[a].first == b || links[a].second == b) return a;
    if (!a || links[b].first == a || links[b].second == a) return b;
    links.push({.time = now, .first = a, .second = b});
    return links.count - 1;
}

static void join(Ordering& into, const Ordering& other) {
    into = {join(into.observed, other.observed), join(into.acquired, other.acquired),
            join(into.released, other.released)};
}

static void fence(bool device_wide) {
    Ordering& ordering = thread->ordering;
    ordering.acquired = ordering.observed;
    u32 warp_synced = block->warps[thread->index / LANES].synced[DEVICE];
    links.push({++now, running_who(), block->synced[DEVICE], warp_synced, true, device_wide, ordering.acquired,
                ordering.released});
    ordering.released = links.count - 1;
}

static bool covers(const Link& link, const Access& earlier) {
    u32 its_block = link.who / block_threads;
    if (!link.is_fence || its_block != earlier.who / block_threads) return false;
    if (!link.device_wide && its_block != block->index) return false;
    if (link.who == earlier.who) return earlier.time < link.time;
    bool same_warp = link.who % block_threads / LANES == earlier.who % block_threads / LANES;
    return earlier.time < link.block_synced || (same_warp && earlier.time < link.warp_synced);
}

static Knowledge last_root, last_found;  // neighbouring accesses are mostly covered by the same fence

static bool knows(Knowledge root, const Access& earlier) {
    if (root == last_root && covers(links[last_found], earlier)) return true;
    visits++;
    to_visit.count = 0;
    to_visit.push(root);
    while (to_visit.count) {
        Knowledge index = to_visit[--to_visit.count];
        Link& link = links[index];
        if (link.time <= earlier.time || link.visit == visits) continue;  // all that it leads to is older still
        link.visit = visits;
        if (covers(link, earlier)) {
            last_root = root;
            last_found = index;
            return true;
        }
        to_visit.push(link.first);
        to_visit.push(link.second);
    }
    return false;
}

static inline bool ordered_in_block(const Access& earlier, Space space) {
    if (!earlier.time || (space == SHARED && earlier.time < block->synced[SHARED])) return true;
    u32 index = earlier.who - block->index * block_threads;
    if (index >= block_threads) return false;
    if (index == thread->index || earlier.time < block->synced[space]) return true;
    if (index / LANES != thread->index / LANES) return false;
    const Warp& warp = block->warps[index / LANES];
    return earlier.time < warp.synced[space] ||
           (warp.has_pairs && earlier.time < warp.pairs[space][thread->index % LANES][index % LANES]);
}

static inline bool ordered(const Access& earlier, Space space) {
    return ordered_in_block(earlier, space) || knows(thread->ordering.acquired, earlier);
}

static void reset_ordering() {
    now = 1;
    links.count = last_root = last_found = 0;
    links.push({});
}
