/* Memory that another library works on, on streams of its own. pynccl cannot see that work, so a
 * task waits for everything that such a stream holds, and the stream then waits for the task. */
#include "core.h"

/* Makes `queue` wait for a task. */
static bool queue_after(PyObject *queue, PyObject *task)
{
    PyObject *after = task ? PyTuple_Pack(1, task) : NULL;
    bool ok = after && succeeded(commit_empty(NULL, queue, after, NULL));
    Py_XDECREF(after);
    return ok;
}

/* A stream's owner may have closed it, or be capturing it. That never befalls the default one. */
static int is_usable(PyObject *queue)
{
    if (((Queue *)queue)->stream == (void *)LEGACY_STREAM)
        return 1;
    PyObject *answer = PyObject_CallMethod(queue, "usable", NULL);
    int usable = answer ? answer == Py_True : -1;
    Py_XDECREF(answer);
    return usable;
}

/* `met` maps each stream that the task waits for to whether it is to wait for the task in turn. */
static bool meet(Task *task, PyObject *other, bool follows, PyObject *met)
{
    if (other == (PyObject *)task->queue)
        return true;
    PyObject *known = PyDict_GetItem(met, other);
    if (!known) {
        PyObject *now = commit_empty(NULL, other, NULL, NULL);
        bool ok = queue_after((PyObject *)task->queue, now);
        Py_XDECREF(now);
        if (!ok)
            return false;
    }
    return known == Py_True || !PyDict_SetItem(met, other, follows ? Py_True : Py_False);
}

static bool meet_sharers(Task *task, PyObject *object, PyObject *met)
{
    Buffer *buffer = (Buffer *)object;
    if (Py_TYPE(object) != BufferType)
        return true;
    bool ok = !is_set(buffer->producer) || meet(task, buffer->producer, true, met);
    if (!is_set(buffer->allocation) || !is_set(buffer->allocation->followed))
        return ok;
    PyObject *followed = Py_NewRef(buffer->allocation->followed);
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(followed); i++) {
        PyObject *other = PyTuple_GetItem(followed, i);
        int usable = PyDict_GetItem(met, other) ? 1 : is_usable(other);
        /* Whoever names a stream orders the other library after it themselves. */
        ok = !usable || (usable > 0 && meet(task, other, task->queue->implicit, met));
    }
    Py_DECREF(followed);
    return ok;
}

/* Before the launch. */
bool wait_for_sharers(Task *task)
{
    PyObject *met = PyDict_New();
    bool ok = met != NULL;
    for (Py_ssize_t i = 0; ok && i < PyTuple_Size(task->calls); i++)
        ok = meet_sharers(task, CALL_OF(task, i)->source, met) &&
             meet_sharers(task, CALL_OF(task, i)->target, met);
    assign(&task->sharers, met);
    Py_XDECREF(met);
    return ok;
}

/* After it. */
bool make_sharers_wait(Task *task)
{
    PyObject *other, *follows;
    bool ok = true;
    for (Py_ssize_t at = 0; ok && PyDict_Next(task->sharers, &at, &other, &follows);)
        ok = follows == Py_False || queue_after(other, (PyObject *)task);
    Py_CLEAR(task->sharers);
    return ok;
}
