/* How streams run: each has a bounded queue and a thread, which dawdles before it works. */
#include <sys/prctl.h>

#include "driver.h"

static struct stream *all_streams;

void *standin_work_new(size_t size, void (*run)(struct work *))
{
    struct work *work = standin_calloc(1, size);
    work->run = run;
    work->references = 1;
    return work;
}

void standin_work_release(struct work *work)
{
    if (!work || --work->references > 0)
        return;
    if (work->destroy)
        work->destroy(work);
    free(work);
}

struct mark stream_end(struct stream *stream) { return (struct mark){stream, stream->submitted}; }

bool mark_reached(struct mark mark) { return !mark.stream || mark.stream->finished >= mark.ticket; }

void await_mark(struct mark mark)
{
    while (!mark_reached(mark))
        pthread_cond_wait(&mark.stream->changed, &driver_lock);
}

/* Waits for what has been submitted so far, not for what other threads add meanwhile. */
void await_context(CUcontext context)
{
    struct mark *ends = NULL;
    size_t count = 0;
    for (struct stream *stream = all_streams; stream; stream = stream->next) {
        if (stream->context == context && !mark_reached(stream_end(stream))) {
            ends = standin_resize(ends, count + 1, sizeof *ends);
            ends[count++] = stream_end(stream);
        }
    }
    for (size_t i = 0; i < count; i++)
        await_mark(ends[i]);
    free(ends);
}

void standin_await_device(int device)
{
    LOCK_DRIVER();
    await_context(&machine.devices[device]);
}

/* Mostly short, now and then long, so that streams overtake each other in many ways. */
static void dawdle(struct stream *stream)
{
    uint64_t random = stream->random = standin_mix(stream->random);
    double seconds = machine.mean_delay * 1.5 * (double)(random >> 40) / (1 << 24);
    if (random % 64 == 0)
        seconds *= 22;
    if (seconds > 10e-6) /* a sleep cannot be shorter */
        standin_sleep(seconds);
}

static void *run_stream(void *argument)
{
    struct stream *stream = argument;
    prctl(PR_SET_TIMERSLACK, 1000);
    LOCK_DRIVER();
    while (stream->open || stream->finished < stream->submitted) {
        if (stream->finished == stream->submitted) {
            pthread_cond_wait(&stream->changed, &driver_lock);
            continue;
        }
        struct entry entry = stream->entries[stream->finished % QUEUE_DEPTH];
        await_mark(entry.after);
        if (entry.work) {
            bool broken = stream->context->sticky_error;
            pthread_mutex_unlock(&driver_lock);
            if (!entry.work->prompt)
                dawdle(stream);
            if (!broken)
                entry.work->run(entry.work);
            standin_work_release(entry.work);
            pthread_mutex_lock(&driver_lock);
        }
        stream->finished++;
        pthread_cond_broadcast(&stream->changed);
    }
    stream->has_thread = false;
    return NULL;
}

struct stream *stream_open(CUcontext context, unsigned flags, int priority)
{
    static uint64_t ids;
    struct stream *stream = all_streams;
    while (stream && (stream->open || stream->has_thread))
        stream = stream->next;
    if (!stream) {
        stream = standin_calloc(1, sizeof *stream);
        pthread_cond_init(&stream->changed, NULL);
        stream->next = all_streams;
        all_streams = stream;
    }
    stream->context = context;
    stream->life = context->life;
    stream->flags = flags;
    stream->priority = priority;
    stream->open = true;
    stream->id = ++ids;
    stream->random = machine.seed ^ (stream->id << 8 | (uint64_t)context->physical);
    return stream;
}

/* What is queued still runs. */
void stream_close(struct stream *stream)
{
    stream->open = false;
    pthread_cond_broadcast(&stream->changed);
}

static void push(struct stream *stream, struct mark after, struct work *work)
{
    while (stream->submitted - stream->finished == QUEUE_DEPTH)
        pthread_cond_wait(&stream->changed, &driver_lock);
    if (work)
        work->references++;
    stream->entries[stream->submitted++ % QUEUE_DEPTH] = (struct entry){after, work};
    if (!stream->has_thread) {
        stream->has_thread = true;
        standin_start_thread(run_stream, stream);
    }
    pthread_cond_broadcast(&stream->changed);
}

static void push_wait(struct stream *stream, struct mark mark)
{
    if (mark.stream != stream && !mark_reached(mark))
        push(stream, mark, NULL);
}

/* The legacy stream and the blocking streams of its context wait for each other. */
static void follow_legacy_rules(struct stream *stream)
{
    struct stream *legacy = stream->context->legacy_stream;
    if (stream == legacy) {
        for (struct stream *other = all_streams; other; other = other->next)
            if (other->context == stream->context && !(other->flags & CU_STREAM_NON_BLOCKING))
                push_wait(stream, stream_end(other));
    } else if (legacy && !(stream->flags & CU_STREAM_NON_BLOCKING)) {
        push_wait(stream, stream_end(legacy));
    }
}

struct mark enqueue(struct stream *stream, struct mark after, struct work *work)
{
    follow_legacy_rules(stream);
    if (work && work->chain)
        push_wait(stream, *work->chain);
    push(stream, after, work);
    if (work && work->chain)
        *work->chain = stream_end(stream);
    return stream_end(stream);
}

struct mark stream_horizon(struct stream *stream)
{
    if (stream == stream->context->legacy_stream && mark_reached(stream_end(stream)))
        follow_legacy_rules(stream);
    return stream_end(stream);
}
