/* Recording why a communicator stopped, telling the other ranks, and reporting on them. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "shared.h"

enum failure engine_failure(struct comm *comm) { return LOAD(comm->failed); }

/* Only the first change of presence counts: a rank that failed and then closed is FAILED. */
void depart(struct comm *comm, enum presence presence)
{
    if (!atomic_compare_exchange_strong(&comm->members[comm->rank].presence, &(int){PRESENT},
                                        presence))
        return;
    atomic_fetch_add(&comm->header->departures, 1);
    for (int rank = 0; rank < comm->size; rank++) {
        int on = atomic_load(&comm->sleeps_on[rank]);
        if (on == ANYBODY || on == comm->rank + 1)
            ring(comm, rank);
    }
}

static enum failure stop(struct comm *comm, const struct failure_report *report)
{
    if (engine_failure(comm))
        return engine_failure(comm);
    comm->failure = *report;
    comm->failure.sequence = comm->sequence;
    STORE(comm->failed, report->failure);
    if (LOAD(comm->attached)) {
        comm->members[comm->rank].failure = comm->failure;
        depart(comm, FAILED);
    }
    return report->failure;
}

enum failure fail(struct comm *comm, enum failure failure, const char *format, ...)
{
    struct failure_report report = {.failure = failure, .origin = comm->rank, .lost = -1};
    va_list values;
    va_start(values, format);
    vsnprintf(report.cause, sizeof report.cause, format, values);
    va_end(values);
    return stop(comm, &report);
}

/* `rank` is needed and gone. If it stopped for a cause that concerns all, that cause is ours. */
enum failure fail_for_want_of(struct comm *comm, int rank)
{
    struct failure_report report = {.failure = FAILURE_LOST, .origin = comm->rank, .lost = rank};
    const struct failure_report *theirs = &comm->members[rank].failure;
    enum presence presence = presence_of(comm, rank);
    if (presence != FAILED) {
        snprintf(report.cause, sizeof report.cause, "rank %d (pid %d) %s", rank,
                 LOAD(comm->members[rank].pid),
                 presence == CLOSED    ? "closed its communicator or exited"
                 : presence == ABORTED ? "raised an exception or aborted, or met its deadline"
                                       : "was killed or crashed");
        return stop(comm, &report);
    }
    bool private_cause = theirs->failure == FAILURE_INTERRUPTED ||
                         theirs->failure == FAILURE_SYSTEM ||
                         (theirs->failure == FAILURE_TIMEOUT && comm->joined);
    if (!private_cause)
        return stop(comm, theirs);
    snprintf(report.cause, sizeof report.cause, "rank %d gave up, because %.900s", rank,
             theirs->cause);
    return stop(comm, &report);
}

void engine_note_loss(struct comm *comm, int rank)
{
    if (presence_of(comm, rank) > CLOSED)
        fail_for_want_of(comm, rank);
}

enum presence presence_of(struct comm *comm, int rank)
{
    _Atomic int *presence = &comm->members[rank].presence;
    if (LOAD(*presence) != PRESENT || segment_holder_lives(comm->segment, rank))
        return LOAD(*presence);
    /* It may have closed in good order between the two looks. */
    return LOAD(*presence) == PRESENT ? DEAD : LOAD(*presence);
}

/* Others may read a text while it changes. They get a garbled message at worst. */
static void publish_text(_Atomic uint64_t *words, const char *text, size_t bytes)
{
    for (size_t i = 0; i < bytes / 8; i++) {
        uint64_t word;
        memcpy(&word, text + 8 * i, 8);
        atomic_store_explicit(&words[i], word, memory_order_relaxed);
    }
}

static void read_text(char *text, _Atomic uint64_t *words, size_t bytes)
{
    for (size_t i = 0; i < bytes / 8; i++) {
        uint64_t word = atomic_load_explicit(&words[i], memory_order_relaxed);
        memcpy(text + 8 * i, &word, 8);
    }
    text[bytes - 1] = 0;
}

void publish_call(struct comm *comm, const struct op *op)
{
    struct member *me = &comm->members[comm->rank];
    publish_text(me->label, op->label.text, LABEL_BYTES);
    STORE(me->sequence, op->sequence);
}

void engine_excuse(struct comm *comm, uint64_t occasion, const char *reason)
{
    struct member *me = &comm->members[comm->rank];
    char text[EXCUSE_BYTES] = {0};
    snprintf(text, sizeof text, "%s", reason);
    publish_text(me->excuse, text, sizeof text);
    STORE(me->excuse_for, occasion);
}

void engine_report_failure(struct comm *comm, struct failure_report *report)
{
    *report = engine_failure(comm) ? comm->failure : (struct failure_report){.lost = -1};
}

void engine_report_rank(struct comm *comm, int rank, struct rank_report *report)
{
    memset(report, 0, sizeof *report);
    if (!LOAD(comm->attached))
        return;
    struct member *member = &comm->members[rank];
    report->presence = presence_of(comm, rank);
    report->awaited = LOAD(comm->peers[rank].awaited);
    report->pid = LOAD(member->pid);
    report->gone = report->presence != ABSENT && !segment_holder_lives(comm->segment, rank);
    report->sequence = LOAD(member->sequence);
    read_text(report->label, member->label, LABEL_BYTES);
    report->excuse_for = LOAD(member->excuse_for);
    read_text(report->excuse, member->excuse, EXCUSE_BYTES);
}
