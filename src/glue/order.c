/* The order of the work on memory.
 *
 * A reader waits for the last write, and a writer for the last use on every other queue. A task
 * also remembers whose results it reads: if one of those fails, its own result is garbage too.
 * Nothing here calls Python, so finding and noting happen at one instant for all other threads. */
#include "core.h"

/* The failure, if any, that has left garbage within a buffer. */
PyObject *garbage_in(const struct side *side)
{
    PyObject *damage = side->allocation->damage;
    for (Py_ssize_t i = 0; is_set(damage) && i < LENGTH(damage); i++) {
        PyObject *range = item_of(damage, i);
        char *start = PyLong_AsVoidPtr(item_of(range, 0));
        char *stop = PyLong_AsVoidPtr(item_of(range, 1));
        if (start < side->stop && side->start < stop)
            return item_of(range, 2);
    }
    return NULL;
}

bool wait_for(Task *task, Task *other)
{
    bool in_order = other->state == DONE || (other->state == QUEUED && other->queue == task->queue);
    return in_order || keep_latest(&task->waits, other);
}

static bool depend_on(Task *task, Task *writer)
{
    /* A communicator's calls fail from some point on, so a later one stands for an earlier one. */
    bool implied = task->comm && writer->comm == task->comm && !writer->inputs.count &&
                   (!writer->signature_room || (writer->state == QUEUED && !writer->receives_signatures));
    if (!writer->failure && (writer->state == DONE || implied))
        return true;
    return add_task(&task->inputs, writer);
}

Py_ssize_t new_search(void)
{
    static Py_ssize_t searches;
    return ++searches;
}

static bool is_whole(const struct side *side) { return side->stop - side->start >= side->allocation->nbytes; }

bool find_predecessors(Task *task)
{
    bool ok = true;
    for (Py_ssize_t i = 0, count = LENGTH(task->calls); i < count; i++) {
        const Call *call = CALL_OF(task, i);
        Allocation *read = call->in.allocation, *written = call->out.allocation;
        if (read) {
            EACH(writer, read->writers)
                ok &= wait_for(task, writer) && depend_on(task, writer);
            if (!task->failure)
                task->failure = Py_XNewRef(garbage_in(&call->in));
        }
        if (written) {
            EACH(user, written->uses)
                ok &= wait_for(task, user);
            /* The task will stand for all the contents, also those that it leaves as they are. */
            EACH(writer, written->writers)
                ok &= is_whole(&call->out) || depend_on(task, writer);
        }
    }
    return ok;
}

bool note_on_buffers(Task *task)
{
    bool ok = !task->scratch || keep_latest(&task->scratch->allocation->uses, task);
    for (Py_ssize_t i = 0, count = LENGTH(task->calls); i < count; i++) {
        const Call *call = CALL_OF(task, i);
        Allocation *read = call->in.allocation, *written = call->out.allocation;
        if (read)
            ok &= keep_latest(&read->uses, task);
        if (!written)
            continue;
        /* The tasks of one launch may write to different views, side by side. */
        for (int at = written->writers.count - 1; at >= 0; at--)
            if (written->writers.at[at]->serial != task->serial)
                drop_task(&written->writers, at);
        ok &= keep_latest(&written->uses, task) && add_task(&written->writers, task);
        if (is_set(written->damage) && is_whole(&call->out))
            assign(&written->damage, Py_None);
    }
    return ok;
}
