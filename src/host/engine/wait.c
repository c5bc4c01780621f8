/* Waiting: spin or yield briefly, then sleep on a futex, and look around a few times a second.
 *
 * No wake-up is lost, because each side writes, fences and then reads:
 *     the sleeper says whom it waits for,  fences,  and tests its condition once more;
 *     the other rank makes its progress,   fences,  and looks for sleepers.
 * At least one of them sees what the other wrote. */
#include <linux/futex.h>
#include <sched.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "shared.h"

#define SPIN_SECONDS 200e-6 /* longer than a wake-up takes, so that one sleep does not breed more */
#define TURNS_PER_CLOCK 32
#define MOST_RANKS_TO_YIELD 16
#define SLOW_YIELD_SECONDS 1e-3 /* about the shortest time slice */
#define LONGEST_WITHOUT_YIELD 0.25
#define SECONDS_BETWEEN_MOVES 0.02

double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static double look_interval(const struct comm *comm) { return comm->size <= 32 ? 0.05 : 0.25; }

/* ---- Waking ---- */

void ring(struct comm *comm, int rank)
{
    _Atomic uint32_t *bell = &comm->members[rank].bell;
    atomic_fetch_add(bell, 1);
    syscall(SYS_futex, bell, FUTEX_WAKE, 1, NULL, NULL, 0);
}

void ring_if_asleep(struct comm *comm, int rank)
{
    fence();
    if (LOAD(comm->sleeps_on[rank]) == ANYBODY)
        ring(comm, rank);
}

void announce_progress(struct comm *comm)
{
    fence();
    if (!LOAD(comm->header->sleepers))
        return;
    for (int rank = 0; rank < comm->size; rank++)
        if (LOAD(comm->sleeps_on[rank]) == comm->rank + 1)
            ring(comm, rank);
}

/* ---- Looking around ---- */

/* A waiting rank reads it at every look. A much longer gap means that the process was not running:
 * after Ctrl-Z, in a debugger, or while a scheduler had stopped the job. */
static double read_stopwatch(const struct comm *comm, struct stopwatch *stopwatch)
{
    double time = now(), gap = time - stopwatch->last_read, longest = look_interval(comm) + 0.2;
    stopwatch->last_read = time;
    return stopwatch->seconds += gap < longest ? gap : longest;
}

enum failure check_patience(struct comm *comm, struct stopwatch *stopwatch)
{
    const struct patience *patience = comm->patience;
    if (LOAD(comm->abort))
        return fail(comm, FAILURE_ABORTED, "it was aborted");
    if (patience->interrupted && patience->interrupted())
        return fail(comm, FAILURE_INTERRUPTED, "it was interrupted");
    if (read_stopwatch(comm, stopwatch) > patience->seconds)
        return fail(comm, FAILURE_TIMEOUT, "it waited %g s for other ranks", patience->seconds);
    return FAILURE_NONE;
}

/* A rank tests its condition between any two of its looks. So if every rank was seen stuck, and
 * each has since looked twice without getting out of that same wait, none ever will. Ranks that
 * are gone change nothing either; whoever needs one of them finds out at its first look. */
static bool deadlocked(struct comm *comm, struct wait *wait)
{
    bool same = wait->state.all_stalled, looked = true;
    wait->state.all_stalled = false;
    for (int rank = 0; rank < comm->size; rank++) {
        struct member *member = &comm->members[rank];
        uint64_t stall = LOAD(member->stall);
        if (!stall && presence_of(comm, rank) == PRESENT)
            return false;
        same &= stall == comm->peers[rank].stall;
        comm->peers[rank].stall = stall;
        looked &= !stall || LOAD(member->looks) >= comm->peers[rank].looks + 3;
    }
    wait->state.all_stalled = true;
    if (!same)
        for (int rank = 0; rank < comm->size; rank++)
            comm->peers[rank].looks = LOAD(comm->members[rank].looks);
    if (!same || !looked)
        return false;
    /* A rank that died in its wait stopped looking, so it does not get here. */
    for (int rank = 0; rank < comm->size; rank++)
        if (LOAD(comm->members[rank].stall) != comm->peers[rank].stall)
            return false;
    return true;
}

static enum failure look_around(struct comm *comm, struct wait *wait)
{
    struct member *me = &comm->members[comm->rank];
    if (wait->mark_awaited(comm, wait->context))
        return engine_failure(comm);

    /* A rank may do its part and then leave. So it is lost only if it was gone at the last look
     * and is awaited still, with the caller's condition tested in between. */
    int suspect = wait->state.suspect;
    if (suspect && LOAD(comm->peers[suspect - 1].awaited))
        return fail_for_want_of(comm, suspect - 1);
    wait->state.suspect = 0;
    for (int rank = 0; rank < comm->size && !wait->state.suspect; rank++)
        if (LOAD(comm->peers[rank].awaited) && presence_of(comm, rank) > PRESENT)
            wait->state.suspect = rank + 1;
    if (wait->state.suspect)
        return FAILURE_NONE;

    if (!wait->state.stalled)
        STORE(me->stall, ++comm->stalls);
    wait->state.stalled = true;
    atomic_fetch_add(&me->looks, 1);
    if (comm->joined && deadlocked(comm, wait))
        return fail(comm, FAILURE_DEADLOCK, "every rank is waiting for another");
    return check_patience(comm, &wait->state.stopwatch);
}

/* ---- One turn of a wait ---- */

/* Yielding is the cheapest way to let another rank have this processor. But if other programs want
 * it too, each yield gives them a whole time slice, while a sleeper keeps its claim. So after a slow
 * yield the rank goes to sleep instead, for long enough that trying again costs little. */
static bool yield(struct comm *comm, double time)
{
    if (time < comm->no_yield_until)
        return false;
    sched_yield();
    double took = now() - time, pause = 32 * took;
    if (took > SLOW_YIELD_SECONDS)
        comm->no_yield_until = time + took + (pause < LONGEST_WITHOUT_YIELD ? pause : LONGEST_WITHOUT_YIELD);
    return true;
}

/* The kernel can leave two ranks taking turns on one processor for a long time, since it does not
 * know that they wait for each other. This moves the thread to one where no rank was last seen,
 * among those that it is allowed, and gives it back its freedom at once. */
static bool move_aside(struct comm *comm, double time)
{
    cpu_set_t allowed, vacant;
    if (time < comm->no_move_until || sched_getaffinity(0, sizeof allowed, &allowed))
        return false;
    comm->no_move_until = time + SECONDS_BETWEEN_MOVES;
    vacant = allowed;
    for (int rank = 0; rank < comm->size; rank++)
        CPU_CLR((size_t)LOAD(comm->members[rank].cpu) - 1, &vacant); /* it ignores a bad number */
    if (!CPU_COUNT(&vacant))
        return false;
    STORE(comm->members[comm->rank].cpu, 0); /* or the other rank would move too */
    return !sched_setaffinity(0, sizeof vacant, &vacant) &&
           !sched_setaffinity(0, sizeof allowed, &allowed);
}

/* Returns true while it is better to stay awake. */
static bool spin(struct comm *comm, struct wait *wait, int on)
{
    if (comm->crowded && comm->size > MOST_RANKS_TO_YIELD)
        return false;
    if (!comm->crowded && ++wait->state.turns % TURNS_PER_CLOCK) {
        relax();
        return true;
    }
    double time = now();
    if (!wait->state.began)
        wait->state.began = time;
    if (time - wait->state.began > SPIN_SECONDS)
        return false;
    if (comm->crowded)
        return yield(comm, time);
    /* Spinning is no use if the rank that we wait for needs this very processor. */
    int cpu = sched_getcpu() + 1;
    if (LOAD(comm->members[comm->rank].cpu) != cpu)
        STORE(comm->members[comm->rank].cpu, cpu);
    return LOAD(comm->members[on == ANYBODY ? wait->likeliest : on].cpu) != cpu ||
           move_aside(comm, time) || yield(comm, time);
}

static enum failure doze(struct comm *comm, struct wait *wait, int on)
{
    struct member *me = &comm->members[comm->rank];
    int sleeps_on = on == ANYBODY ? ANYBODY : on + 1;
    if (!wait->state.armed) {
        wait->state.armed = true;
        wait->state.stopwatch.last_read = now();
        wait->state.next_look = wait->state.stopwatch.last_read + look_interval(comm);
        atomic_fetch_add(&comm->header->sleepers, 1);
    }
    if (LOAD(comm->sleeps_on[comm->rank]) == sleeps_on) {
        unsigned departures = LOAD(comm->header->departures);
        double time = now();
        if (time >= wait->state.next_look || departures != wait->state.departures ||
            wait->state.suspect || LOAD(comm->abort)) {
            wait->state.departures = departures;
            wait->state.next_look = time + look_interval(comm);
            return look_around(comm, wait);
        }
        struct timespec nap = {.tv_nsec = (long)(1e9 * (wait->state.next_look - time))};
        syscall(SYS_futex, &me->bell, FUTEX_WAIT, wait->state.bell, &nap, NULL, 0);
    }
    wait->state.bell = LOAD(me->bell);
    STORE(comm->sleeps_on[comm->rank], sleeps_on);
    fence();
    return FAILURE_NONE;
}

enum failure idle(struct comm *comm, struct wait *wait, int on)
{
    if (!wait->state.armed && spin(comm, wait, on))
        return FAILURE_NONE;
    enum failure failure = doze(comm, wait, on);
    if (failure)
        stop_waiting(comm, wait);
    return failure;
}

void stop_waiting(struct comm *comm, struct wait *wait)
{
    if (wait->state.armed) {
        STORE(comm->sleeps_on[comm->rank], NOBODY);
        STORE(comm->members[comm->rank].stall, 0);
        atomic_fetch_sub(&comm->header->sleepers, 1);
        if (!engine_failure(comm) && (wait->state.stalled || wait->state.suspect))
            for (int rank = 0; rank < comm->size; rank++)
                STORE(comm->peers[rank].awaited, false);
    }
    memset(&wait->state, 0, sizeof wait->state);
}
