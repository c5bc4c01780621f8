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

/* The calls as one task, if they all have one communicator and one stream. Sends and recvs run last. */
static PyObject *as_lone_task(PyObject *calls)
{
    Py_ssize_t count = LENGTH(calls), done = 0;
    const Call *first = count ? (Call *)PyList_GetItem(calls, 0) : NULL;
    for (Py_ssize_t i = 1; first && i < count; i++) {
        const Call *call = (Call *)PyList_GetItem(calls, i);
        first = call->comm == first->comm && call->queue == first->queue ? first : NULL;
    }
    PyObject *sorted = first ? PyTuple_New(count) : NULL;
    for (int transfers = 0; sorted && transfers < 2; transfers++)
        for (Py_ssize_t i = 0; i < count; i++)
            if (((Call *)PyList_GetItem(calls, i))->plan->transfer == transfers)
                PyTuple_SetItem(sorted, done++, Py_NewRef(PyList_GetItem(calls, i)));
    Task *task = sorted ? new_task((PyObject *)first->comm, (PyObject *)first->queue, sorted) : NULL;
    PyObject *tasks = task ? PyTuple_Pack(1, task) : NULL;
    Py_XDECREF(sorted);
    Py_XDECREF((PyObject *)task);
    return tasks;
}

/* As in submit.c, C launches the usual case, and leaves obstacles, waits and all else to Python. */
static bool leave(Work *work)
{
    PyObject *tasks = work->state == RECORDING && !is_set(work->outer) ? as_lone_task(work->calls) : NULL;
    assign(&work->tasks, tasks ? tasks : Py_None);
    Py_XDECREF(tasks);
    int launched = tasks ? commit(tasks, work->waits) : PyErr_Occurred() ? -1 : 0;
    Task *task = launched > 0 ? TASK_OF(tasks, 0) : NULL;
    if (task && work->waits && !needs_wait(task) && !LENGTH(work->deliveries)) {
        work->state = LAUNCHED;
        assign(&work->calls, Py_None);
        return true;
    }
    if (launched >= 0 && succeeded(HOOK(leave_group, work)))
        return true;
    /* After Ctrl-C, say, the caller will take its arrays for free. */
    for (Py_ssize_t i = 0; is_set(work->tasks) && i < LENGTH(work->tasks); i++)
        if (TASK_OF(work->tasks, i)->blocks && TASK_OF(work->tasks, i)->state != NEW)
            return give_up(work->tasks, SEAL_NONE);
    return false;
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
    bool ok = restore_scope(work) && leave(work);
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
