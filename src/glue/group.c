/* The two ends of a `with group()` block. They are in C because Ctrl-C can stop a Python function
 * at its first line, and a group that stayed open would swallow every later call. */
#include "core.h"

static bool start_recording(Work *work, Work *outer)
{
    bool nested = is_set(outer);
    PyObject *made[] = {nested ? Py_NewRef(outer->calls) : PyList_New(0),
                        nested ? Py_NewRef(outer->reads) : new_spans(),
                        nested ? Py_NewRef(outer->writes) : new_spans(), PyList_New(0)};
    PyObject **fields[] = {&work->calls, &work->reads, &work->writes, &work->deliveries};
    bool ok = made[0] && made[1] && made[2] && made[3];
    for (int i = 0; i < 4; i++) {
        assign(fields[i], ok ? made[i] : Py_None);
        Py_XDECREF(made[i]);
    }
    assign(&work->outer, outer);
    work->first = ok ? LENGTH(work->calls) : 0;
    return ok;
}

PyObject *enter_group(PyObject *object, PyObject *unused)
{
    (void)unused;
    Work *work = (Work *)object;
    if (work->state != UNUSED)
        return PyErr_Format(PyExc_ValueError, "group: this one has been used; call group() for each block");
    Scope *before = current_scope();
    Scope *inside = before ? changed_scope(before, before->queues, before->deterministic, work) : NULL;
    if (inside && start_recording(work, before->group) && enter_scope(inside)) {
        assign(&work->before, before);
        assign(&work->inside, inside);
        work->state = RECORDING, work->open = true;
    }
    Py_XDECREF((PyObject *)inside);
    Py_XDECREF((PyObject *)before);
    return work->open ? Py_NewRef(object) : NULL;
}

/* The streams and the mode stay as the block has left them. Usually that is as it found them. */
static bool restore_scope(Work *work)
{
    if (is_current_scope(work->inside))
        return enter_scope(work->before);
    Scope *now = current_scope();
    Scope *after = now ? changed_scope(now, now->queues, now->deterministic, work->outer) : NULL;
    bool ok = after && enter_scope(after);
    Py_XDECREF((PyObject *)after);
    Py_XDECREF((PyObject *)now);
    return ok;
}

/* __exit__(kind, error, traceback) */
PyObject *exit_group(PyObject *object, PyObject *const *args, Py_ssize_t n)
{
    Work *work = (Work *)object;
    if (!expect(n, 3) || !work->open)
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_ValueError, "group: this one is not open");
    work->open = false;
    if (args[0] != Py_None)
        work->state = DROPPED;
    bool ok = restore_scope(work) && succeeded(HOOK(leave_group, work));
    if (!ok && work->state == RECORDING)
        work->state = DROPPED;
    if (work->state == DROPPED) {
        assign(&work->calls, Py_None);
        assign(&work->deliveries, Py_None);
    }
    void *ended[] = {&work->reads, &work->writes, &work->claims, &work->before, &work->inside};
    for (size_t i = 0; i < sizeof ended / sizeof *ended; i++)
        assign(ended[i], Py_None);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* lone_task(calls): a task for a list of recorded calls. None unless they all have one communicator
 * and one stream. Sends and recvs run last. */
static PyObject *lone_task(PyObject *module, PyObject *calls)
{
    (void)module;
    Py_ssize_t count = PyList_Size(calls), done = 0;
    const Call *first = count > 0 ? (Call *)PyList_GetItem(calls, 0) : NULL;
    bool alike = first != NULL;
    for (Py_ssize_t i = 1; alike && i < count; i++) {
        const Call *call = (Call *)PyList_GetItem(calls, i);
        alike = call->comm == first->comm && call->queue == first->queue;
    }
    PyObject *sorted = alike ? PyTuple_New(count) : NULL;
    if (!sorted)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    for (int transfers = 0; transfers < 2; transfers++)
        for (Py_ssize_t i = 0; i < count; i++)
            if (((Call *)PyList_GetItem(calls, i))->plan->transfer == transfers)
                PyTuple_SetItem(sorted, done++, Py_NewRef(PyList_GetItem(calls, i)));
    Task *task = new_task((PyObject *)first->comm, (PyObject *)first->queue, sorted);
    Py_DECREF(sorted);
    return (PyObject *)task;
}

PyMethodDef group_functions[] = {{"lone_task", lone_task, METH_O, NULL}, {0}};
