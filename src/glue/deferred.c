/* Deferred launches. A caller that never waits notes its tasks as usual. If the rest of the launch
 * could block, a launcher makes it: a thread that takes such launches in order. */
#include "core.h"

PyObject *deferred;

Py_ssize_t deferred_cost(const Queue *queue)
{
    Py_ssize_t cost = 0;
    Task *task;
    for (Py_ssize_t i = 0; i < LENGTH(deferred); i++)
        EACH_TASK(task, PyList_GetItem(deferred, i))
            cost += launching(task) && task->queue == queue ? task->cost : 0;
    return cost;
}

static bool is_on_nccl(const Task *task) { return task->comm && task->queue->runtime->context; }

/* A deferred launch keeps its place on its stream, and among its thread's calls of NCCL, whose
 * order must be the same on all ranks. Of each launcher's, the latest stands for the earlier ones. */
bool keep_behind_deferred(Task *task)
{
    bool ok = true;
    Task *other;
    for (Py_ssize_t i = LENGTH(deferred) - 1; i >= 0; i--)
        EACH_TASK(other, PyList_GetItem(deferred, i)) {
            bool ahead = launching(other) &&
                         (other->queue == task->queue ||
                          (is_on_nccl(task) && is_on_nccl(other) && other->thread == task->thread));
            EACH(known, task->turn)
                ahead &= known->launcher != other->launcher;
            ok &= !ahead || add_task(&task->turn, other);
        }
    return ok;
}

/* One thread's calls of NCCL have one launcher. For all other work, each stream has its own. */
static uint64_t launcher_for(PyObject *tasks)
{
    Task *task;
    EACH_TASK(task, tasks)
        if (is_on_nccl(task))
            return task->thread;
    return mix(TASK_OF(tasks, 0)->thread, (uintptr_t)TASK_OF(tasks, 0)->queue);
}

static PyObject *oldest_deferred(uint64_t launcher)
{
    for (Py_ssize_t i = 0; i < LENGTH(deferred); i++)
        if (TASK_OF(PyList_GetItem(deferred, i), 0)->launcher == launcher)
            return PyList_GetItem(deferred, i);
    return NULL;
}

static void forget_deferred(PyObject *tasks)
{
    for (Py_ssize_t i = 0; i < LENGTH(deferred); i++)
        if (PyList_GetItem(deferred, i) == tasks)
            PyList_SetSlice(deferred, i, i + 1, NULL);
}

/* Work on pynccl's own arrays returns at once, also if something else must come first. */
static bool would_hold_up_arrays(PyObject *tasks)
{
    bool waits = false;
    Task *task;
    EACH_TASK(task, tasks) {
        if (task->blocks || task->urgent || task->borrows || task->capturing || !LENGTH(task->calls))
            return false;
        waits |= must_await_turn(task);
    }
    return waits;
}

bool should_defer(PyObject *tasks)
{
    Task *task = TASK_OF(tasks, 0);
    /* A collective behind a deferred launch waits, or a loop of them might never catch up. */
    if ((signed_tasks || (LENGTH(deferred) && !task->comm)) && would_hold_up_arrays(tasks))
        return true;
    EACH_TASK(task, tasks)
        if (task->may_defer && (must_await_turn(task) || task->cost > BUDGET || may_block(task)))
            return true;
    return false;
}

/* 1 if it is deferred, 0 if this thread must make it after all, or -1 with an exception. */
int defer(PyObject *tasks)
{
    Task *task, *first = TASK_OF(tasks, 0);
    uint64_t launcher = launcher_for(tasks);
    EACH_TASK(task, tasks)
        task->launcher = launcher;
    bool is_running = oldest_deferred(launcher);
    PyObject *started = PyList_Append(deferred, tasks) ? NULL : is_running ? Py_NewRef(Py_True) : HOOK(start_launcher, first);
    int outcome = !started ? -1 : started == Py_True;
    Py_XDECREF(started);
    if (outcome < 1 && !first->resumed)
        forget_deferred(tasks);
    return outcome;
}

/* resume(launcher): makes its oldest deferred launch, and returns whether it has another. */
static PyObject *py_resume(PyObject *module, PyObject *number)
{
    (void)module;
    uint64_t launcher = PyLong_AsUnsignedLongLong(number);
    PyObject *tasks = Py_XNewRef(oldest_deferred(launcher));
    bool ours = tasks && !TASK_OF(tasks, 0)->resumed;
    if (ours) {
        TASK_OF(tasks, 0)->resumed = true;
        if (!carry_out(tasks, NULL)) {
            if (TASK_OF(tasks, 0)->failure) /* whoever waits for the task raises it */
                PyErr_Clear();
            else
                PyErr_WriteUnraisable(tasks);
        }
        forget_deferred(tasks);
    }
    bool more = ours && oldest_deferred(launcher);
    Py_XDECREF(tasks);
    return PyBool_FromLong(more);
}

PyMethodDef deferred_functions[] = {{"resume", py_resume, METH_O, NULL}, {0}};
