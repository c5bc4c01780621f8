/* Streams and events on the CPU, shaped like CUDA's. A stream is a queue with a thread. */
#ifndef PYNCCL_STREAM_H
#define PYNCCL_STREAM_H

#include <stdbool.h>
#include <stddef.h>

struct stream;

/* The first member of a malloc'd block that describes some work. */
struct task {
    struct task *next;
    void (*run)(struct task *);
};

/* Queues the task, or runs it at once if `stream` is NULL. Either way it is freed after its run.
 * Returns false if the stream's thread cannot be started; the task is the caller's again. */
bool stream_submit(struct stream *stream, struct task *task);

/* The same for a copy of the `bytes` that begin with the task. False also if memory has run out. */
bool stream_submit_copy(struct stream *stream, const struct task *task, size_t bytes);

#endif
