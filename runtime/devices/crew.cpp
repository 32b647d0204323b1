// Shares a task between threads. Python owns the threads; between tasks that follow closely they wait here, since
// waking one through Python takes 50 us.
#ifdef _WIN32
#define EXPORT extern "C" __declspec(dllexport)
extern "C" int SwitchToThread();
static void let_others_run() { SwitchToThread(); }
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
extern "C" int sched_yield();
static void let_others_run() { sched_yield(); }
#endif

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_SEQ_CST)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_SEQ_CST)
#define ADD(variable, value) __atomic_add_fetch(&(variable), value, __ATOMIC_SEQ_CST)

constexpr int PATIENCE = 500;  // yields: a few hundred microseconds

struct Board {
    void (*run)(void*);
    void* task;
    unsigned long long tasks, open;  // `open` is the number of the task on offer, or 0
    int serving, working;            // helpers in `serve`, or on their way there; and those of them in `run`
};

// Returns how many more helpers the caller must send to `serve`.
EXPORT int offer(Board* board, void (*run)(void*), void* task, int helpers) {
    board->run = run;
    board->task = task;
    STORE(board->open, ++board->tasks);
    int missing = helpers - LOAD(board->serving);
    return missing > 0 ? ADD(board->serving, missing), missing : 0;
}

// Works on the task that is on offer, and returns when nobody does any more.
EXPORT void finish(Board* board) {
    if (!LOAD(board->open)) return;
    board->run(board->task);
    STORE(board->open, 0ull);
    while (LOAD(board->working)) let_others_run();
}

EXPORT void serve(Board* board) {
    unsigned long long done = 0;
    auto has_work = [&] {
        unsigned long long open = LOAD(board->open);
        return open && open != done;
    };
    for (int waited = 0;; waited++) {
        if (has_work()) {
            ADD(board->working, 1);
            if ((done = LOAD(board->open))) board->run(board->task);
            ADD(board->working, -1);
            waited = 0;
        } else if (waited < PATIENCE) {
            let_others_run();
        } else {
            ADD(board->serving, -1);
            if (!has_work()) return;
            ADD(board->serving, 1);  // a task came meanwhile, and may have counted on this helper
        }
    }
}

struct Copy {
    int next, blocks;
    char *target, *source;
    unsigned long long size;
};

EXPORT void copy(Copy* task) {
    unsigned long long share = (task->size / task->blocks / 64 + 1) * 64;
    for (unsigned long long start; (start = (ADD(task->next, 1) - 1) * share) < task->size;)
        __builtin_memcpy(task->target + start, task->source + start, task->size - start < share ? task->size - start : share);
}
