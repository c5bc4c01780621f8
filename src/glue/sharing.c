/* Streams that a task is ordered with, beside its own: those on which other libraries use its
 * memory, and the further ones that the calls of a group were given. pynccl cannot see all their
 * work, so the task waits for everything that they hold. Some then wait for the task in turn. */
#include "core.h"

bool join(Task *task, PyObject *queue, bool waits_in_turn)
{
    if (queue == (PyObject *)task->queue || task->capturing)
        return true;
    task->urgent |= waits_in_turn && ((Queue *)queue)->exposed;
    if (!task->sharers && !(task->sharers = PyDict_New()))
        return false;
    return PyDict_GetItem(task->sharers, queue) == Py_True ||
           !PyDict_SetItem(task->sharers, queue, waits_in_turn ? Py_True : Py_False);
}

bool find_sharers(Task *task, const Buffer *buffer)
{
    PyObject *followed = is_set(buffer->allocation) ? buffer->allocation->followed : NULL;
    task->shared |= is_set(buffer->producer) || is_set(followed);
    /* If the caller, or the user of its group, waits for the end, the producer's stream need not. */
    bool ok = !is_set(buffer->producer) || join(task, buffer->producer, buffer->producer_waits && !buffer->blocks);
    followed = Py_XNewRef(followed);
    for (Py_ssize_t i = 0; ok && is_set(followed) && !task->capturing && i < LENGTH(followed); i++) {
        PyObject *other = item_of(followed, i);
        /* A stream's owner may have closed it, or be capturing it. That never befalls the default one.
         * Whoever names a stream for the call orders the other library after it themselves. */
        if (((Queue *)other)->stream == (void *)LEGACY_STREAM)
            ok = join(task, other, task->queue->implicit);
        else if (other != (PyObject *)task->queue)
            task->obstacles |= FOLLOWED;
    }
    Py_XDECREF(followed);
    return ok;
}

/* Before the launch. */
bool wait_for_sharers(Task *task)
{
    PyObject *other;
    bool ok = true;
    for (Py_ssize_t at = 0; ok && PyDict_Next(task->sharers, &at, &other, NULL);) {
        PyObject *now = mark(other, NULL, true);
        ok = now && (now == Py_None ? (task->obstacles |= NESTED) : wait_for(task, (Task *)now));
        Py_XDECREF(now);
    }
    return ok;
}

/* After it, or after it has been deferred. */
bool make_sharers_wait(Task *task)
{
    PyObject *other, *waits_in_turn, *after = PyTuple_Pack(1, task);
    bool ok = after != NULL;
    for (Py_ssize_t at = 0; ok && PyDict_Next(task->sharers, &at, &other, &waits_in_turn);)
        ok = waits_in_turn == Py_False || succeeded(mark(other, after, true));
    Py_XDECREF(after);
    Py_CLEAR(task->sharers);
    return ok;
}
