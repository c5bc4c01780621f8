/* What can hold a launch up: obstacles that are found before it is noted, and NCCL's connecting. */
#include "core.h"

bool has_room(const Queue *queue, Py_ssize_t cost)
{
    Py_ssize_t load = queue->load + deferred_cost(queue);
    return !load || load + cost <= BUDGET;
}

/* Adds to `task->obstacles` those that depend on the moment. */
bool look_for_obstacles(Task *task, bool may_run_here)
{
    CommState *comm = task->comm;
    Queue *queue = task->queue;
    if (task->state != NEW)
        return PyErr_Format(PyExc_ValueError, "a task is launched only once");
    if (comm && !(comm->open && is_healthy(comm)))
        task->obstacles |= UNHEALTHY;
    if (task->capturing || task->obstacles & ~task->cleared & UNHEALTHY)
        return true;
    if (queue->runtime->forked)
        return check(queue->runtime, "", -1);
    if (comm && meets_pending(task->calls))
        task->obstacles |= PENDING;
    if (comm && launches_until_tidy && !task->cleared && !--launches_until_tidy)
        task->obstacles |= CACHE_FULL;
    if (may_run_here && comm && is_set(comm->last) && poll_task(comm->last) < 0)
        return false;
    /* Borrowed memory should go back soon. Other tasks are retired when their room is needed. */
    if (queue->oldest && (may_run_here || task->borrows) && !poll_queue(queue))
        return false;
    bool fits = has_room(queue, task->cost);
    if (!fits && task->may_defer && LENGTH(deferred) < MOST_DEFERRED)
        fits = true, task->awaits_room = true;
    PyObject *other;
    for (Py_ssize_t at = 0; task->sharers && PyDict_Next(task->sharers, &at, &other, NULL);) {
        if (!has_room((Queue *)other, 2 * LAUNCH_COST) && !poll_queue((Queue *)other))
            return false;
        fits &= has_room((Queue *)other, 2 * LAUNCH_COST) || (task->may_defer && !((Queue *)other)->exposed);
    }
    task->obstacles |= fits ? 0 : QUEUE_FULL;
    return true;
}

bool has_obstacles(PyObject *tasks)
{
    Task *task;
    EACH_TASK(task, tasks)
        if (task->obstacles & ~task->cleared)
            return true;
    return false;
}

/* Whether it is one call with a new count, between two for which NCCL has connected. Another
 * thread's calls do not count, since this one may have to be ordered with them (_engines/gpus.py). */
static bool is_bracketed(Task *task)
{
    const Engine *engine = task->comm->engine;
    const Plan *plan = LENGTH(task->calls) == 1 ? CALL_OF(task, 0)->plan : NULL;
    PyObject *brackets = plan ? PyDict_GetItem(engine->brackets, (PyObject *)plan->steps) : NULL, *bracket;
    for (Py_ssize_t at = 0; brackets && PyDict_Next(brackets, &at, NULL, &bracket);)
        if (PyLong_AsSsize_t(item_of(bracket, 0)) <= plan->repeats &&
            plan->repeats <= PyLong_AsSsize_t(item_of(bracket, 1)) &&
            PyLong_AsUnsignedLongLong(item_of(bracket, 3)) == task->thread)
            return PySet_Contains(engine->connected, item_of(bracket, 2)) > 0;
    return false;
}

/* Whether issuing it could take waiting for other ranks: for a check, or in NCCL, where no deadline reaches. */
bool may_block(Task *task)
{
    PyObject *connected = task->comm ? task->comm->engine->connected : NULL;
    if (task->comm && task->comm->exchanges_checks)
        return true;
    if (!is_set(connected))
        return false;
    if (task->capturing || ended_graphs)
        return true;
    PyObject *kind = PyLong_FromUnsignedLongLong(task->kind);
    bool known = kind && PySet_Contains(connected, kind) > 0;
    Py_XDECREF(kind);
    PyErr_Clear();
    return !known && !is_bracketed(task);
}
