/* A stream counts the tasks that it was given and those that it has finished. An event is just a
 * stream and a count, so recording one costs the stream's thread nothing. */
#include "stream.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "nccl_abi.h"

struct stream {
    pthread_mutex_t lock;
    pthread_cond_t work_came, work_ended;
    struct task *first, *last;
    uint64_t submitted;
    uint64_t awaited; /* the least count that a thread sleeps for; to wake it sooner only costs time */
    _Atomic uint64_t finished;
    _Atomic int references; /* the owner, the thread, and each event or wait that names it */
    bool has_thread, closing;
};

struct position {
    struct stream *stream; /* NULL: always reached */
    uint64_t count;
};

struct event {
    pthread_mutex_t lock;
    struct position position;
};

static void release(struct stream *stream)
{
    if (stream && atomic_fetch_sub(&stream->references, 1) == 1) {
        pthread_mutex_destroy(&stream->lock);
        pthread_cond_destroy(&stream->work_came);
        pthread_cond_destroy(&stream->work_ended);
        free(stream);
    }
}

static void *serve(void *argument)
{
    struct stream *stream = argument;
    pthread_setname_np(pthread_self(), "pynccl-stream");
    pthread_mutex_lock(&stream->lock);
    while (stream->first || !stream->closing) {
        struct task *task = stream->first;
        if (!task) {
            pthread_cond_wait(&stream->work_came, &stream->lock);
            continue;
        }
        stream->first = task->next;
        pthread_mutex_unlock(&stream->lock);
        task->run(task);
        free(task);
        pthread_mutex_lock(&stream->lock);
        if (++stream->finished >= stream->awaited) {
            stream->awaited = UINT64_MAX; /* those who must sleep on will set it again */
            pthread_cond_broadcast(&stream->work_ended);
        }
    }
    pthread_mutex_unlock(&stream->lock);
    release(stream);
    return NULL;
}

static bool start_thread(struct stream *stream)
{
    pthread_t thread;
    sigset_t all, before; /* signals are for the program's own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    stream->has_thread = !pthread_create(&thread, NULL, serve, stream);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (stream->has_thread) {
        stream->references++;
        pthread_detach(thread);
    }
    return stream->has_thread;
}

bool stream_submit(struct stream *stream, struct task *task)
{
    if (!stream) {
        task->run(task);
        free(task);
        return true;
    }
    pthread_mutex_lock(&stream->lock);
    bool running = stream->has_thread || start_thread(stream);
    if (running) {
        task->next = NULL;
        *(stream->first ? &stream->last->next : &stream->first) = task;
        stream->last = task;
        stream->submitted++;
    }
    pthread_mutex_unlock(&stream->lock);
    pthread_cond_signal(&stream->work_came);
    return running;
}

bool stream_submit_copy(struct stream *stream, const struct task *task, size_t bytes)
{
    struct task *copy = malloc(bytes);
    if (copy && stream_submit(stream, memcpy(copy, task, bytes)))
        return true;
    free(copy);
    return false;
}

EXPORT struct stream *pyncclHostStreamCreate(void)
{
    struct stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return NULL;
    pthread_condattr_t steady;
    pthread_condattr_init(&steady);
    pthread_condattr_setclock(&steady, CLOCK_MONOTONIC);
    pthread_mutex_init(&stream->lock, NULL);
    pthread_cond_init(&stream->work_came, NULL);
    pthread_cond_init(&stream->work_ended, &steady);
    pthread_condattr_destroy(&steady);
    stream->references = 1;
    stream->awaited = UINT64_MAX;
    return stream;
}

/* Returns at once. Queued work still runs. */
EXPORT void pyncclHostStreamDestroy(struct stream *stream)
{
    pthread_mutex_lock(&stream->lock);
    stream->closing = true;
    pthread_cond_signal(&stream->work_came);
    pthread_mutex_unlock(&stream->lock);
    release(stream);
}

/* ---- Events ---- */

static bool reached(struct position position)
{
    return !position.stream || position.stream->finished >= position.count;
}

/* With no deadline, waits for as long as it takes. */
static void wait_until(struct position position, const struct timespec *deadline)
{
    struct stream *stream = position.stream;
    if (reached(position))
        return;
    pthread_mutex_lock(&stream->lock);
    for (int late = 0; !late && !reached(position);) {
        if (position.count < stream->awaited)
            stream->awaited = position.count;
        late = deadline ? pthread_cond_timedwait(&stream->work_ended, &stream->lock, deadline)
                        : pthread_cond_wait(&stream->work_ended, &stream->lock);
    }
    pthread_mutex_unlock(&stream->lock);
}

/* The caller releases the stream. */
static struct position borrow(struct event *event)
{
    pthread_mutex_lock(&event->lock);
    struct position position = event->position;
    if (position.stream)
        position.stream->references++;
    pthread_mutex_unlock(&event->lock);
    return position;
}

/* pynccl uses its events again and again, so there is no call that destroys one. */
EXPORT ncclResult_t pyncclHostEventCreate(struct event **event, unsigned flags)
{
    (void)flags;
    if (!(*event = calloc(1, sizeof **event)))
        return ncclSystemError;
    pthread_mutex_init(&(*event)->lock, NULL);
    return ncclSuccess;
}

EXPORT int pyncclHostEventRecord(struct event *event, struct stream *stream)
{
    stream->references++;
    pthread_mutex_lock(&stream->lock);
    struct position position = {stream, stream->submitted};
    pthread_mutex_unlock(&stream->lock);

    pthread_mutex_lock(&event->lock);
    struct stream *before = event->position.stream;
    event->position = position;
    pthread_mutex_unlock(&event->lock);
    release(before);
    return 0;
}

/* Returns whether the event was reached within `seconds`, which may be 0 or infinite. */
EXPORT int pyncclHostEventWait(struct event *event, double seconds)
{
    struct position position = borrow(event);
    if (seconds > 1e9) { /* more nanoseconds than can be counted */
        wait_until(position, NULL);
    } else if (seconds > 0) {
        struct timespec deadline;
        clock_gettime(CLOCK_MONOTONIC, &deadline);
        long long nanoseconds = deadline.tv_nsec + (long long)(1e9 * seconds);
        deadline.tv_sec += nanoseconds / 1000000000;
        deadline.tv_nsec = nanoseconds % 1000000000;
        wait_until(position, &deadline);
    }
    bool done = reached(position);
    release(position.stream);
    return done;
}

EXPORT int pyncclHostEventQuery(struct event *event)
{
    enum { NOT_READY = 600 }; /* as in CUDA */
    return pyncclHostEventWait(event, 0) ? 0 : NOT_READY;
}

struct wait_task {
    struct task task;
    struct position position;
};

static void run_wait(struct task *task)
{
    struct position position = ((struct wait_task *)task)->position;
    wait_until(position, NULL);
    release(position.stream);
}

/* Later work on `stream` starts only after the event, as it is recorded now. */
EXPORT ncclResult_t pyncclHostStreamWaitEvent(struct stream *stream, struct event *event,
                                              unsigned flags)
{
    (void)flags;
    struct wait_task *wait = malloc(sizeof *wait);
    if (!wait)
        return ncclSystemError;
    *wait = (struct wait_task){{.run = run_wait}, borrow(event)};
    if (stream_submit(stream, &wait->task))
        return ncclSuccess;
    release(wait->position.stream);
    free(wait);
    return ncclSystemError;
}
