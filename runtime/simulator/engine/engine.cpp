// Runs a grid of threads on one CPU thread. A block runs warp by warp, each thread until it waits or ends.
//
// Blocks start in a scrambled order, and one that touches a flag is often set aside for another, so that a kernel
// meets neighbours that are only half done. The order is the same on every run.
#include "collectives.h"
#include "halves.h"
#include "matrix.h"
#include "memory.h"

Dim ikun_sim_thread, ikun_sim_block, ikun_sim_block_size, ikun_sim_grid_size;
u32 ikun_sim_line, ikun_sim_lane;
u64 ikun_sim_arguments[512];

constexpr u32 MAX_RESIDENT = 64, PAUSES_FOR_A_BLOCK = 3;
constexpr u64 POLLS_FOR_A_TURN = 256, POLLS_BEFORE_GIVING_UP = 1ul << 26, SCHEDULER_STACK = 1 << 16;

constexpr u32 TICKS_IN_A_SLICE = 1 << 16;

static Block* slots[MAX_RESIDENT];
static List<char*> free_stacks, all_stacks;
static u64 pooled_stack_size;
static void *scheduler, *caller;
static void* suspended;  // where the launch goes on in its next slice; null if none is under way
static u32 ticks;
static u64 polls, random_state;

static u32 random_below(u32 limit) {
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 33) % limit;
}

static Dim position_of(u32 index, Dim size) { return {index % size.x, index / size.x % size.y, index / size.x / size.y}; }

static void leave_thread() {
    thread->line = ikun_sim_line;
    switch_stack(&thread->stack_pointer, scheduler);
}

static void abandon_launch() {
    void* abandoned;
    switch_stack(&abandoned, caller);
    __builtin_unreachable();
}

// For each round of a loop and each turn of a thread. Now and then the caller gets to handle its signals.
EXPORT void ikun_sim_tick() {
    if (++ticks % TICKS_IN_A_SLICE == 0) switch_stack(&suspended, caller);
}

static void pause_block() {
    block->wants_pause = true;
    thread->state = READY;
    leave_thread();
}

static void allow_pause() {
    if (launch->resident_blocks > 1 && block->pauses < PAUSES_FOR_A_BLOCK && !random_below(4)) {
        block->pauses++;
        pause_block();
    }
}

// A thread that keeps looking at a flag lets the others run.
static void count_poll(Kind kind) {
    polls = kind == ATOMIC_WRITE ? 1 : polls + 1;
    if (kind == ATOMIC_READ && polls > POLLS_BEFORE_GIVING_UP)
        fault(ikun_sim_line, 0, "endless wait: thread %u of block %u spins on a value that no running block will "
              "write; blocks start in any order, and need not run at once", thread->index, block->index);
    if (polls % POLLS_FOR_A_TURN == 0) pause_block();
}

static void thread_main() {
    launch->entry();
    thread->state = DONE;
    leave_thread();
}

static void run_thread(Thread& one) {
    ikun_sim_tick();
    if (one.state == NEW) {
        if (!free_stacks.count) {
            all_stacks.push(checked((char*)malloc(launch->stack_size)));
            free_stacks.push(all_stacks[all_stacks.count - 1]);
        }
        one.stack = free_stacks[--free_stacks.count];
        // Staggered, or the tops of all stacks would fall into the same few cache sets.
        one.stack_pointer = prepare_stack(one.stack + launch->stack_size - one.index % 64 * 64, thread_main);
    }
    thread = &one;
    ikun_sim_thread = one.position;
    ikun_sim_lane = one.index % LANES;
    ikun_sim_line = one.line;
    switch_stack(&scheduler, one.stack_pointer);
    if (one.state == DONE) free_stacks.push(one.stack), polls = 0;
}

static void run_warp(u32 warp) {
    Thread* lanes = block->threads + warp * LANES;
    for (bool paused = false; !paused;) {
        for (Thread* lane = lanes; lane < lanes + warp_lanes(warp); lane++) {
            if (lane->state <= READY) run_thread(*lane);
            paused |= lane->state == READY;
        }
        if (!paused && !resolve_warp(warp)) return;
    }
}

// Runs the block until it ends (true) or is set aside.
static bool run_block() {
    ikun_sim_block = block->position;
    block->wants_pause = false;
    u32 warps = (block_threads + LANES - 1) / LANES;
    do {
        for (u32 turn = 0; turn < warps; turn++) run_warp(block->index & 1 ? warps - 1 - turn : turn);
        if (block->wants_pause) return false;
    } while (resolve_barrier());
    return true;
}

static void start_block(Block*& slot, u32 index) {
    if (!slot) slot = checked((Block*)calloc(1, sizeof(Block)));
    block = slot;
    if (!block->shared) {  // its first block in this launch
        block->shared = checked((SharedCopy*)calloc(regions.count + 1, sizeof(SharedCopy)));
        for (u32 region = 0; region < regions.count; region++) block->shared[region].shadow = EMPTY_SHADOW;
        for (u32 one = 0; one < block_threads; one++) {
            block->threads[one].index = one;
            block->threads[one].position = position_of(one, launch->block);
        }
    }
    for (u32 region = 0; region < regions.count; region++) block->shared[region].in_use = false;
    block->index = index;
    block->position = position_of(index, launch->grid);
    block->live = true;
    block->pauses = block->shared_bytes = 0;
    block->synced[DEVICE] = block->synced[SHARED] = ++now;
    for (u32 one = 0; one < block_threads; one++) {
        block->threads[one].state = NEW;
        block->threads[one].ordering = {};
        block->threads[one].copies.count = block->threads[one].copy_groups = 0;
    }
    for (u32 warp = 0; warp * LANES < block_threads; warp++) {
        block->warps[warp].synced[DEVICE] = block->warps[warp].synced[SHARED] = 0;
        block->warps[warp].has_pairs = false;
    }
}

// A step that visits each of `count` blocks once, neighbours far apart.
static u64 scrambling_step(u64 count) {
    for (u64 step = count * 5 / 8 + 1;; step++) {
        u64 a = step, b = count;
        while (b) a %= b, a ^= b, b ^= a, a ^= b;
        if (a == 1) return step;
    }
}

static void run_grid() {
    reset_ordering();
    add_regions(launch->buffers);
    add_regions(launch->statics);
    u64 count = u64(launch->grid.x) * launch->grid.y * launch->grid.z, step = scrambling_step(count);
    if (count * block_threads >> 32) fault(0, 0, "the simulator runs at most 2^32 threads in a launch");
    u32 live = 0;
    for (u64 started = 0; started < count || live;) {
        if (started < count && live < launch->resident_blocks) {
            Block** slot = slots;
            while (*slot && (*slot)->live) slot++;
            start_block(*slot, ++started * step % count);
            live++;
        } else {
            do block = slots[random_below(launch->resident_blocks)];
            while (!block || !block->live);
            swap_shared(false);
        }
        if (run_block()) block->live = false, live--;
        else swap_shared(true);
    }
    abandon_launch();
}

static void drop_stacks() {
    for (char* stack : all_stacks) free(stack);
    all_stacks.count = free_stacks.count = 0;
}

static void clean_up() {
    for (Block* slot : slots) {
        if (!slot || !slot->shared) continue;
        for (u32 region = 0; region < regions.count; region++) {
            free(slot->shared[region].saved);
            free(slot->shared[region].shadow.cells);
        }
        free(slot->shared);
        slot->shared = nullptr;
        slot->live = false;
    }
    release_regions();
    if (all_stacks.count > MAX_THREADS || free_stacks.count != all_stacks.count) drop_stacks();
}

// Runs a slice of the launch, and says whether there is more. At a fault, its `message` is no longer empty.
EXPORT int ikun_sim_resume() {
    void* next = suspended;
    suspended = nullptr;
    switch_stack(&caller, next);
    if (!suspended) clean_up();
    return suspended != nullptr;
}

EXPORT void ikun_sim_cancel() {
    if (suspended) clean_up();
    suspended = nullptr;
}

// Starts a launch, and runs its first slice.
EXPORT int ikun_sim_launch(Launch* requested) {
    ikun_sim_cancel();  // a fork's child may have inherited one
    launch = requested;
    if (launch->stack_size != pooled_stack_size) drop_stacks();
    pooled_stack_size = launch->stack_size;
    memcpy(ikun_sim_arguments, launch->arguments, launch->argument_count * sizeof(u64));
    ikun_sim_grid_size = launch->grid;
    ikun_sim_block_size = launch->block;
    block_threads = launch->block.x * launch->block.y * launch->block.z;
    polls = random_state = ticks = 0;
    static char stack[SCHEDULER_STACK];  // so that a fault in the scheduler, too, is a switch back to here
    suspended = prepare_stack(stack + sizeof stack, run_grid);
    return ikun_sim_resume();
}
