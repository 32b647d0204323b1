// Runs the blocks of a launch on several threads, and lets Python handle its signals meanwhile.
//
// Kernels never look for an interrupt, which would slow their loops. Instead a watchdog notices when Python's main
// thread stays long in one launch, and sends it SIGURG. If that finds the thread in the kernel's own code, where it
// holds no lock, the handler runs Python's handlers. If one of those raises, every thread jumps out of the kernel.
// Windows has no such signal, so there all this happens between blocks.
#include <stddef.h>
#include <stdint.h>

#define LOAD(variable) __atomic_load_n(&(variable), __ATOMIC_SEQ_CST)
#define STORE(variable, value) __atomic_store_n(&(variable), value, __ATOMIC_SEQ_CST)
#define SWAP(variable, value) __atomic_exchange_n(&(variable), value, __ATOMIC_SEQ_CST)
#define ADD(variable, value) __atomic_add_fetch(&(variable), value, __ATOMIC_SEQ_CST)

constexpr int PATIENCE = 2000;  // yields, most of a millisecond, before a helper sleeps: waking one takes 50
constexpr int MOST_HELPERS = 1023, MOST_RUNS = 16, STACK_BYTES = 16 << 20;
constexpr int TICK_MS = 100, IDLE_TICKS = 50;

// ---- The system

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <windows.h>
#define EXPORT extern "C" __declspec(dllexport)

static uintptr_t this_thread() { return GetCurrentThreadId(); }
static void let_others_run() { SwitchToThread(); }
static void sleep_ms(int time) { Sleep(time); }

template <void (*body)(void*)> static bool start_thread(void* argument) {
    LPTHREAD_START_ROUTINE start = [](void* argument) -> DWORD { return body(argument), 0; };
    HANDLE thread = CreateThread(nullptr, STACK_BYTES, start, argument, STACK_SIZE_PARAM_IS_A_RESERVATION, nullptr);
    return thread && CloseHandle(thread);
}

struct Semaphore {
    HANDLE handle;

    void reset() { handle = CreateSemaphoreW(nullptr, 0, MAXLONG, nullptr); }
    void post(int count) { ReleaseSemaphore(handle, count, nullptr); }
    void wait() { WaitForSingleObject(handle, INFINITE); }
};
#else
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/ucontext.h>
#include <time.h>
#define EXPORT extern "C" __attribute__((visibility("default")))

static uintptr_t this_thread() { return (uintptr_t)pthread_self(); }
static void let_others_run() { sched_yield(); }

static void sleep_ms(int time) {
    timespec span = {0, time * 1000000L};
    nanosleep(&span, nullptr);
}

template <void (*body)(void*)> static bool start_thread(void* argument) {
    pthread_t thread;
    pthread_attr_t options;
    pthread_attr_init(&options);
    pthread_attr_setstacksize(&options, STACK_BYTES);
    pthread_attr_setdetachstate(&options, PTHREAD_CREATE_DETACHED);
    int error = pthread_create(&thread, &options, [](void* it) -> void* { return body(it), nullptr; }, argument);
    pthread_attr_destroy(&options);
    return !error;
}

struct Semaphore {
    pthread_mutex_t mutex;
    pthread_cond_t posted;
    int value;

    void reset() { *this = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0}; }

    void post(int count) {
        pthread_mutex_lock(&mutex);
        value += count;
        pthread_mutex_unlock(&mutex);
        while (count--) pthread_cond_signal(&posted);
    }

    void wait() {
        pthread_mutex_lock(&mutex);
        while (!value) pthread_cond_wait(&posted, &mutex);
        value--;
        pthread_mutex_unlock(&mutex);
    }
};

static const char* interrupted_address(const ucontext_t* context) {
#if defined(__APPLE__) && defined(__aarch64__)
    return (const char*)context->uc_mcontext->__ss.__pc;
#elif defined(__APPLE__)
    return (const char*)context->uc_mcontext->__ss.__rip;
#elif defined(__aarch64__)
    return (const char*)context->uc_mcontext.pc;
#elif defined(__x86_64__)
    return (const char*)context->uc_mcontext.gregs[REG_RIP];
#else
    return nullptr;
#endif
}
#endif

// ---- Tasks and those who work on them

struct Entry {
    void (*run)(void** arguments, int block, int blocks);
    const char *code_start, *code_end;
};

// As Python packs it.
struct Launch {
    const Entry* entry;
    int blocks, threads;
    void* arguments[];
};

// A thread starts on a run of blocks of its own, and then helps with the next runs. So it reads memory in order, and
// finds in its cache what it left there in the last launch.
struct Task {
    Launch* launch;
    void* python_state;
    bool stopped;
    struct alignas(64) {
        int taken;
    } runs[MOST_RUNS];
};

// One thread's share of a task.
struct Shift {
    Task* task;
#ifndef _WIN32
    jmp_buf way_out;
#endif
};

struct alignas(64) Worker {
    uintptr_t thread;
    Shift* shift;  // while a signal may end it
};

static struct {
    void* (*release_gil)();
    void (*take_gil)(void*);
    int (*check_signals)();
} python;

static Worker main_thread, helpers[MOST_HELPERS];

static struct {
    Task* task;
    uint64_t tasks, open;         // `open` is the number of the task on offer, or 0
    int hired, serving, working;  // helpers; those that are awake or being woken; and those of them at the task
    bool in_use;
    Semaphore wake;
} board;

static struct {
    uint64_t launches;  // that the main thread has begun
    int depth;          // those that it is in: a signal's handler may run a kernel too
    bool running, check_due;
} watchdog;

static void check_signals(Task* task) {
    if (!LOAD(watchdog.check_due) || LOAD(task->stopped)) return;
    Shift* shift = SWAP(main_thread.shift, nullptr);
    python.take_gil(task->python_state);
    if (python.check_signals()) STORE(task->stopped, true);
    python.release_gil();
    STORE(watchdog.check_due, false);
    STORE(main_thread.shift, shift);
}

static void work(Worker* worker, Task* task, int number) {
    Shift shift;
    shift.task = task;
#ifndef _WIN32
    if (_setjmp(shift.way_out)) return STORE(worker->shift, nullptr);
#endif
    STORE(worker->shift, &shift);
    Launch* launch = task->launch;
    const int64_t runs = launch->threads < MOST_RUNS ? launch->threads : MOST_RUNS;
    for (int turn = 0; turn < runs; turn++) {
        const int run = (number + turn) % runs, start = launch->blocks * int64_t(run) / runs;
        const int stop = launch->blocks * int64_t(run + 1) / runs;
        for (int block; !LOAD(task->stopped) && (block = start + ADD(task->runs[run].taken, 1) - 1) < stop;) {
            launch->entry->run(launch->arguments, block, launch->blocks);
            if (worker == &main_thread) check_signals(task);
        }
    }
    STORE(worker->shift, nullptr);
}

// ---- Interrupts

#ifdef _WIN32
static void interrupt(Worker&) {}
#else
static void on_signal(int, siginfo_t*, void* context) {
    Worker* worker = &main_thread;
    for (int index = 0; LOAD(worker->thread) != this_thread(); worker = &helpers[index++])
        if (index == MOST_HELPERS) return;
    Shift* shift = LOAD(worker->shift);
    if (!shift) return;
    const Entry* entry = shift->task->launch->entry;
    const char* address = interrupted_address((ucontext_t*)context);
    if (address < entry->code_start || address >= entry->code_end) return;  // in the C library: it is sent again
    int error = errno;
    if (worker == &main_thread) check_signals(shift->task);
    if (LOAD(shift->task->stopped)) _longjmp(shift->way_out, 1);
    errno = error;
}

static void interrupt(Worker& worker) {
    struct sigaction action;
    if (!LOAD(worker.shift) || sigaction(SIGURG, nullptr, &action)) return;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
        action.sa_sigaction = on_signal;
        action.sa_flags = SA_SIGINFO | SA_RESTART | SA_NODEFER;  // a jump out must not leave the signal blocked
        sigemptyset(&action.sa_mask);
        sigaction(SIGURG, &action, nullptr);
    }
    if (action.sa_sigaction == on_signal) pthread_kill((pthread_t)worker.thread, SIGURG);  // else it is the program's
}
#endif

// It ends after a few idle seconds, so that a program that has no launches has no wake-ups either.
static void watch(void*) {
    for (int idle = 0;; idle++) {
        uint64_t launch = LOAD(watchdog.launches);
        auto is_same_launch = [&] { return LOAD(watchdog.depth) && LOAD(watchdog.launches) == launch; };
        sleep_ms(TICK_MS);
        if (LOAD(watchdog.depth) || LOAD(watchdog.launches) != launch) idle = 0;
        if (is_same_launch()) STORE(watchdog.check_due, true);
        for (; is_same_launch() && LOAD(watchdog.check_due); sleep_ms(1)) interrupt(main_thread);
        if (idle < IDLE_TICKS) continue;
        STORE(watchdog.running, false);
        if (!LOAD(watchdog.depth) || SWAP(watchdog.running, true)) return;  // a launch may have counted on it meanwhile
    }
}

// ---- Helpers

// Between tasks that follow closely a helper stays awake.
static void serve(Worker* worker) {
    uint64_t done = 0;
    auto has_work = [&] {
        uint64_t open = LOAD(board.open);
        return open && open != done;
    };
    for (int waited = 0;; waited++) {
        if (has_work()) {
            ADD(board.working, 1);
            if ((done = LOAD(board.open))) work(worker, board.task, worker - helpers + 1);
            ADD(board.working, -1);
            waited = 0;
        } else if (waited < PATIENCE) {
            let_others_run();
        } else {
            ADD(board.serving, -1);
            if (!has_work()) return;
            ADD(board.serving, 1);  // a task came meanwhile, and may have counted on this helper
        }
    }
}

static void help(void* worker) {
    STORE(((Worker*)worker)->thread, this_thread());
    for (;; serve((Worker*)worker)) board.wake.wait();
}

static void offer(Task* task) {
    board.task = task;
    STORE(board.open, ++board.tasks);
    int wanted = task->launch->threads - 1;
    while (board.hired < wanted && board.hired < MOST_HELPERS && start_thread<help>(&helpers[board.hired])) board.hired++;
    int missing = (wanted < board.hired ? wanted : board.hired) - LOAD(board.serving);
    if (missing > 0) ADD(board.serving, missing), board.wake.post(missing);
}

// Returns when no helper works on the task any more, since its buffers may be freed next.
static void finish(Worker* caller, Task* task) {
    STORE(board.open, uint64_t(0));
    while (LOAD(board.working)) {
        if (caller == &main_thread) check_signals(task);
        if (LOAD(task->stopped)) {
            for (int index = 0; index < board.hired; index++) interrupt(helpers[index]);
            sleep_ms(1);
        } else {
            let_others_run();
        }
    }
}

// ---- For Python

// Takes the GIL from its caller, and returns with it, and with the exception that a signal's handler raised, if any.
EXPORT void run(Launch* launch) {
    Task task = {launch, python.release_gil()};
    Worker other_thread = {};
    Worker* caller = this_thread() == main_thread.thread ? &main_thread : &other_thread;
    if (caller == &main_thread) {
        ADD(watchdog.launches, 1);
        ADD(watchdog.depth, 1);
        if (!LOAD(watchdog.running) && !SWAP(watchdog.running, true) && !start_thread<watch>(nullptr))
            STORE(watchdog.running, false);
    }
    bool is_shared = launch->threads > 1 && !SWAP(board.in_use, true);  // or another caller keeps the cores busy
    if (is_shared) offer(&task);
    work(caller, &task, 0);
    if (is_shared) finish(caller, &task), STORE(board.in_use, false);
    if (caller == &main_thread) ADD(watchdog.depth, -1);
    python.take_gil(task.python_state);
}

EXPORT void set_up(uintptr_t main, void* (*release_gil)(), void (*take_gil)(void*), int (*check_signals)()) {
    main_thread.thread = main;
    python = {release_gil, take_gil, check_signals};
    board.wake.reset();
}

// In a fork's child, whose one thread is now the main one.
EXPORT void forget_threads() {
    for (int index = 0; index <= board.hired && index < MOST_HELPERS; index++) helpers[index] = {};
    main_thread = {this_thread(), nullptr};
    watchdog = {};
    board = {};
    board.wake.reset();
}

static void copy_block(void** arguments, int block, int blocks) {
    char *target = (char*)arguments[0], *source = (char*)arguments[1];
    size_t size = (size_t)arguments[2], share = (size / blocks / 64 + 1) * 64, start = block * share;
    if (start < size) __builtin_memcpy(target + start, source + start, size - start < share ? size - start : share);
}

EXPORT const Entry copy = {copy_block, nullptr, nullptr};
