// Shares work among threads in pieces. The caller leads and works too, and waits only for pieces that were begun.
//
// The helpers are PyTorch's own OpenMP threads where it has them, since those spin after each of its operators and
// would fight any others for the cores. OpenMP waits for all of them at the end of a call, though, so on a crowded
// machine, and where there is no OpenMP, a pool of our own helps.
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#define MOST_THREADS 128
#define SPIN 200e-6   // seconds of waiting after which a thread gives up its core
#define TURN 500e-6   // a helper of the pool offers its core so often, to lose it while it holds no piece
#define STALL 1e-3    // a leader that loses so much time in one call takes the machine to be crowded...
#define CROWDED 0.5   // ...for so long

#ifdef __linux__
void GOMP_parallel_start(void (*)(void *), void *, unsigned) __attribute__((weak));
void GOMP_parallel_end(void) __attribute__((weak));
int omp_get_max_threads(void) __attribute__((weak));
#else
static void (*const GOMP_parallel_start)(void (*)(void *), void *, unsigned), (*const GOMP_parallel_end)(void);
static int (*const omp_get_max_threads)(void);
#endif

typedef void Work(const void *job, i64 piece, int thread);

typedef struct {
    // Each thread starts on a range of its own, so that it reads memory front to back: end << 32 | next.
    struct {
        _Alignas(128) _Atomic uint64_t pieces;
    } ranges[MOST_THREADS];
    _Alignas(128) _Atomic i64 unfinished;
    _Alignas(128) Work *work;  // a thread may read these two while it holds a piece
    const void *job;
    _Atomic int threads, joined, is_open;
    _Atomic int sharing;  // the threads that have a range: no more than there are pieces
    int seats;  // no thread's number reaches this; one that was late for a larger team may still join in
    double opened, opened_on_cpu;
} Team;

static struct {
    Team team;
    pthread_mutex_t leading, sleeping;
    pthread_cond_t wake;
    _Atomic int sleepers;
    int helpers;
} pool = {.leading = PTHREAD_MUTEX_INITIALIZER, .sleeping = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static _Thread_local double crowded_until;

static double seconds(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

INLINE double now(void) { return seconds(CLOCK_MONOTONIC); }

INLINE void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

INLINE int has_pieces(uint64_t range) { return (uint32_t)range < range >> 32; }

// Does this thread's pieces, and then those that others have not reached. Returns how many.
static i64 take_pieces(Team *team, int thread, double deadline) {
    i64 taken = 0;
    for (int step = 0, threads = team->sharing; step < threads; step++) {
        _Atomic uint64_t *range = &team->ranges[(thread + step) % threads].pieces;
        const i64 before = taken;
        for (uint64_t seen = *range; has_pieces(seen) && !(deadline && now() > deadline); seen = *range) {
            if (!atomic_compare_exchange_weak(range, &seen, seen + 1)) continue;
            team->work(team->job, (uint32_t)seen, thread);
            taken++;
        }
        // It reports before it looks further, since the leader may be waiting for just these.
        if (taken > before && !(team->unfinished -= taken - before)) break;
    }
    return taken;
}

static void help_for_one_call(void *shared) {
    Team *team = shared;
    for (const int thread = ++team->joined; thread < team->seats && team->is_open; relax())
        if (has_pieces(team->ranges[thread].pieces)) take_pieces(team, thread, 0);
}

static void *help_for_ever(void *number) {
    const int thread = (intptr_t)number;
    _Atomic uint64_t *own = &pool.team.ranges[thread].pieces;
    for (double worked = now(), offered = worked;; relax()) {
        if (has_pieces(*own)) {
            take_pieces(&pool.team, thread, offered + TURN);
            worked = now();
        }
        if (now() > offered + TURN) sched_yield(), offered = now();
        if (now() < worked + SPIN) continue;
        pthread_mutex_lock(&pool.sleeping);
        pool.sleepers++;
        while (!has_pieces(*own)) pthread_cond_wait(&pool.wake, &pool.sleeping);
        pool.sleepers--;
        pthread_mutex_unlock(&pool.sleeping);
        worked = offered = now();
    }
    return NULL;
}

// A forked child has none of the pool's threads.
static void empty_pool(void) {
    memset(&pool, 0, sizeof(pool));
    pthread_mutex_init(&pool.leading, NULL), pthread_mutex_init(&pool.sleeping, NULL), pthread_cond_init(&pool.wake, NULL);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, empty_pool); }

static void grow_pool(int helpers) {
    if (pool.helpers >= helpers) return;
    sigset_t all, before;  // signals are for the program's own threads
    sigfillset(&all), pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pthread_t id; pool.helpers < helpers; pool.helpers++, pthread_detach(id))
        if (pthread_create(&id, NULL, help_for_ever, (void *)(intptr_t)(pool.helpers + 1))) break;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Returns `own`, or the pool's team.
static Team *open_team(Team *own, i64 threads) {
    threads = MIN(threads, MOST_THREADS);
    own->threads = own->seats = 1;
    if (threads < 2) return own;
    if (GOMP_parallel_start && now() > crowded_until) {
        for (int thread = 0; thread < threads; thread++) atomic_init(&own->ranges[thread].pieces, 0);
        own->threads = own->seats = threads;
        own->joined = own->sharing = 0;
        own->is_open = 1;
        own->opened = now(), own->opened_on_cpu = seconds(CLOCK_THREAD_CPUTIME_ID);
        // For a smaller team than PyTorch's, libgomp would end threads and start them again each time.
        GOMP_parallel_start(help_for_one_call, own, MAX(threads, omp_get_max_threads ? omp_get_max_threads() : 0));
        return own;
    }
    if (pthread_mutex_trylock(&pool.leading)) return own;  // it serves another caller, so this one works alone
    grow_pool(threads - 1);
    pool.team.seats = pool.helpers + 1;
    pool.team.threads = MIN(threads, pool.team.seats);
    return &pool.team;
}

static void close_team(Team *team) {
    if (team == &pool.team) {
        pthread_mutex_unlock(&pool.leading);
    } else if (team->threads > 1) {
        team->is_open = 0;
        const double on_cpu = seconds(CLOCK_THREAD_CPUTIME_ID) - team->opened_on_cpu;
        GOMP_parallel_end();
        if (now() - team->opened > 1.15 * on_cpu + STALL) crowded_until = now() + CROWDED;
    }
}

// The outcome of `call`, which may use `team`.
#define WITH_TEAM(threads, call)                    \
    ({                                              \
        Team own, *team = open_team(&own, threads); \
        const i64 outcome = call;                   \
        close_team(team), outcome;                  \
    })

// Calls `work` once for each piece, and returns when all are done.
static void share(Team *team, Work *work, const void *job, i64 pieces) {
    const int threads = MIN(team->threads, pieces);
    if (threads < 2) {
        for (i64 piece = 0; piece < pieces; piece++) work(job, piece, 0);
        return;
    }
    team->work = work, team->job = job, team->unfinished = pieces, team->sharing = threads;
    for (int thread = threads; thread--;) {
        const uint64_t range = CEILING(pieces * (thread + 1), threads) << 32 | CEILING(pieces * thread, threads);
        atomic_store_explicit(&team->ranges[thread].pieces, range, memory_order_release);  // so that the stores overlap
    }
    atomic_thread_fence(memory_order_seq_cst);  // a helper that is going to sleep sees its range, or is seen here
    if (team == &pool.team && pool.sleepers) {
        pthread_mutex_lock(&pool.sleeping);
        pthread_cond_broadcast(&pool.wake);
        pthread_mutex_unlock(&pool.sleeping);
    }
    const double start = now();
    const i64 taken = take_pieces(team, 0, 0);
    if (!team->unfinished) return;
    // A piece that takes far longer than ours belongs to a thread that has lost its core. It can have this one.
    for (const double late = now() + SPIN + 2 * (now() - start) / MAX(taken, 1); team->unfinished; relax())
        if (now() > late) nanosleep(&(struct timespec){0, 20000}, NULL);
}

// The same for work on one row at a time, where a few rows would not repay the call.
static void share_rows(Team *team, Work *work, const void *job, i64 rows) {
    if (rows > 3) share(team, work, job, rows);
    else
        for (i64 row = 0; row < rows; row++) work(job, row, 0);
}
