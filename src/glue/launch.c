/* commit: the one way by which work reaches a stream. Read it from the bottom up.
 *
 * A launch has a task for each communicator in it; nearly always that is one. */
#include "core.h"

#include <stdatomic.h>

/* The launches that this thread is in. There are several only in a signal handler or finalizer. */
static _Thread_local struct frame {
    PyObject *tasks;
    struct frame *outer;
} *innermost;

#define EACH_TASK(task, tasks) \
    for (Py_ssize_t i_ = 0, n_ = PyTuple_Size(tasks); i_ < n_ && (task = TASK_OF(tasks, i_)); i_++)

/* ---- Before anything is noted, an error does no harm ---- */

static bool admit(Task *task, bool may_run_here)
{
    Member *member = task->member;
    Queue *queue = task->queue;
    if (task->state != NEW)
        return PyErr_Format(PyExc_ValueError, "a task is launched only once");
    if (member && !(member->open && is_healthy(member)) && !ask(member, "admit", task, NULL))
        return false;
    if (queue->runtime->forked)
        return check(queue->runtime, "", -1);
    if (task->capturing || task->here)
        return true;
    if (launches_until_tidy && member && !tidy_if_due(member))
        return false;
    if (may_run_here && member && is_set(member->last) && poll_task(member->last) < 0)
        return false;
    /* Borrowed memory should go back soon. Other tasks are retired when their room is needed. */
    if (queue->oldest && (may_run_here || task->borrows) && !poll_queue(queue))
        return false;
    return !queue->load || queue->load + task->cost <= BUDGET || ask(queue, "make_room", task, NULL);
}

static Task *first_launching(const Task *task)
{
    EACH(other, task->waits)
        if (launching(other))
            return other;
    return NULL;
}

static bool look_ahead(Task *task, bool may_run_here)
{
    Member *member = task->member;
    if (member && is_set(member->holder) && launching(member->holder) &&
        !add_task(&task->waits, member->holder))
        return false;
    if (!task->capturing && !find_predecessors(task))
        return false;
    if (member && task->failure) /* another thread has just found its input to be garbage */
        return ask(member, "refuse_garbage", task->failure, NULL);
    /* A signal handler would wait for ever for the launch that it has interrupted. */
    if (innermost && first_launching(task))
        return ask(member ? (void *)member : task->queue, "refuse_nested", first_launching(task), NULL);
    /* A call on the CPU that will be waited for skips the stream, if nothing is ahead of it. */
    task->here |= may_run_here && !task->waits.count && !task->queue->oldest &&
                  !(member && is_set(member->last) && member->last->state != DONE);
    return task->here || task->capturing || take_event(task);
}

/* ---- From here on the task must be sealed, come what may ---- */

/* Whether a collective shares an NCCL group with the next one in that direction. On other engines,
 * whose routes differ, any two collectives of a group count. */
static bool is_fused(Task *task, Py_ssize_t index, int direction)
{
    const Plan *plan = CALL_OF(task, index)->plan;
    for (index += direction; !plan->transfer && index >= 0 && index < PyTuple_Size(task->calls); index += direction) {
        const Plan *next = CALL_OF(task, index)->plan;
        if (!next->leaf)
            return !next->transfer &&
                   (!task->member->desk->like_nccl || (plan->steps->fusable && next->steps->fusable));
    }
    return false;
}

/* Gives a call its number, and tells history and the other ranks. */
static void number(Task *task, Py_ssize_t index)
{
    Member *member = task->member;
    Call *call = CALL_OF(task, index);
    Plan *plan = call->plan;
    task->sequence = ++member->issued;
    member->hidden += plan->hidden;
    PyList_SetItem(member->log, task->sequence % ENTRIES, Py_NewRef((PyObject *)plan));
    PyList_SetItem(member->sites, task->sequence % ENTRIES, Py_NewRef(call->site));
    if (plan->steps->scratch_bytes && is_set(member->scratch))
        assign(&task->scratch, member->scratch);
    if (is_set(member->desk))
        publish_call(member->desk, call, task->sequence,
                     is_fused(task, index, -1) * FUSED_BEFORE | is_fused(task, index, 1) * FUSED_AFTER);
}

static bool note(Task *task, Py_ssize_t serial)
{
    Member *member = task->member;
    task->state = NOTED;
    task->serial = serial;
    if (member) {
        assign(&member->holder, task);
        member->inside++;
    }
    if (task->capturing) { /* nothing runs now, and pynccl will not hear when it does */
        if (is_set(member->desk))
            member->desk->progress->captured = true;
        return true;
    }
    for (Py_ssize_t i = 0, count = member ? PyTuple_Size(task->calls) : 0; i < count; i++)
        if (!CALL_OF(task, i)->plan->leaf)
            number(task, i);
    return note_on_buffers(task);
}

/* Whether the other ranks have nothing against the calls that have just been published. */
static bool is_undisputed(Task *task)
{
    Member *member = task->member;
    if (!member || !(task->sequence || task->capturing) || !is_set(member->desk))
        return true;
    if (member->desk->disputed_number)
        return ask(member, "dispute", NULL, NULL);
    if (!member->desk->like_nccl)
        return true;
    /* A rank that halts posts a notice and then looks for calls in flight. This one has published
     * its call and now looks for notices. With a fence on each side, at least one sees the other. */
    atomic_thread_fence(memory_order_seq_cst);
    return !member->desk->alarm->notices || ask(member, "admit", task, NULL);
}

/* Waits on the CPU for predecessors that other threads are still launching, since those have no
 * event yet. They were all noted earlier, so such waits can never form a circle. */
static bool take_turn(Task *task)
{
    for (Task *other; (other = first_launching(task));)
        if (!ask(task->queue, "await_launch", other, task))
            return false;
    return true;
}

/* The host engine lets a stream go on by itself after a failure, so it has to be told whose results
 * a task sends. On other engines Member.fail gets there first. */
static void name_sources(const Task *task, const Engine *engine, Py_ssize_t search)
{
    EACH(input, task->inputs) {
        if (input->named == search) /* many chains of copies may lead to one task */
            continue;
        input->named = search;
        const Engine *source = input->member ? input->member->engine : NULL;
        if (!source)
            name_sources(input, engine, search); /* a copy */
        else if (source != engine && source->pyncclHostDependOn && source->comm)
            engine->pyncclHostDependOn(engine->comm, source->comm, (uint64_t)input->sequence);
    }
}

static bool order_stream(Task *task)
{
    Member *member = task->member;
    if (!task->event)
        return true;
    static Py_ssize_t searches;
    if (member && member->engine->pyncclHostDependOn && member->engine->comm)
        name_sources(task, member->engine, ++searches);
    /* A communicator runs its calls in order, also when it moves to another stream. */
    if (member && is_set(member->last) && !wait_for(task, member->last))
        return false;
    EACH(other, task->waits)
        if (other->state == QUEUED && other->queue != task->queue && !wait_for_event(task->queue, other))
            return false;
    return true;
}

/* A launch has broken off, and the other ranks are now out of step. Python fails what it touched,
 * and may return a better exception. Only then are the tasks that are in `state` sealed. */
static bool give_up(PyObject *tasks, int state)
{
    PyObject *type, *error, *traceback, *better = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Task *task;
    EACH_TASK(task, tasks) {
        PyObject *owner = Py_XNewRef(task->member ? (PyObject *)task->member : (PyObject *)task->queue);
        PyObject *answer = NULL;
        for (int attempt = 0; owner && !answer && attempt < 8; attempt++) { /* Ctrl-C, again */
            answer = PyObject_CallMethod(owner, "break_off", "OO", task, error);
            PyErr_Clear();
        }
        if (!better)
            better = Py_XNewRef(answer);
        Py_XDECREF(answer);
        Py_XDECREF(owner);
    }
    EACH_TASK(task, tasks)
        if (task->state == state) {
            clear_tasks(&task->waits); /* its stream may not have been told to wait for them */
            seal(task);
            PyErr_Clear();
        }
    if (better && better != error) {
        PyErr_SetObject((PyObject *)Py_TYPE(better), better);
        Py_DECREF(type);
        Py_DECREF(error);
        Py_XDECREF(traceback);
    } else {
        PyErr_Restore(type, error, traceback);
    }
    Py_XDECREF(better);
    return false;
}

/* Issues the steps, and seals the tasks. An engine may call this on its worker thread. */
static bool run(PyObject *tasks)
{
    Task *task;
    EACH_TASK(task, tasks) {
        if (task->state != NOTED) /* the caller gave up before the worker came to it */
            return true;
        task->state = RUNNING;
    }
    bool ok = run_steps(tasks);
    EACH_TASK(task, tasks)
        ok = ok && seal(task);
    return ok || give_up(tasks, RUNNING);
}

/* Whether it is one call with a new count, between two for which NCCL has connected. Another
 * thread's calls do not count, since this one may have to be ordered with them (_engines/gpus.py). */
static bool is_bracketed(Task *task)
{
    const Engine *engine = task->member->engine;
    const Plan *plan = PyTuple_Size(task->calls) == 1 ? CALL_OF(task, 0)->plan : NULL;
    PyObject *brackets = plan ? PyDict_GetItem(engine->brackets, (PyObject *)plan->steps) : NULL, *bracket;
    for (Py_ssize_t at = 0; brackets && PyDict_Next(brackets, &at, NULL, &bracket);)
        if (PyLong_AsSsize_t(PyTuple_GetItem(bracket, 0)) <= plan->repeats &&
            plan->repeats <= PyLong_AsSsize_t(PyTuple_GetItem(bracket, 1)) &&
            PyLong_AsUnsignedLongLong(PyTuple_GetItem(bracket, 3)) == task->thread)
            return PySet_Contains(engine->connected, PyTuple_GetItem(bracket, 2)) > 0;
    return false;
}

/* Whether Python wants to stand around `run`: to trace it, or to keep a deadline while it blocks. */
static bool needs_escort(Task *task)
{
    if (!task->member)
        return false;
    PyObject *connected = task->member->engine->connected;
    if (is_set(task->member->tracer) || !is_set(connected))
        return is_set(task->member->tracer);
    if (task->capturing || ended_graphs)
        return true;
    PyObject *kind = PyLong_FromUnsignedLongLong(task->kind);
    bool known = kind && PySet_Contains(connected, kind) > 0;
    Py_XDECREF(kind);
    PyErr_Clear();
    return !known && !is_bracketed(task);
}

static Py_ssize_t serials;

/* `job`, if any, runs in place of the steps, as the only thing that the communicator does. */
bool commit(PyObject *tasks, bool will_wait, PyObject *job)
{
    Task *task = TASK_OF(tasks, 0);
    Py_ssize_t count = PyTuple_Size(tasks);
    bool may_run_here = will_wait && count == 1 && task->blocks && !task->queue->runtime->context;
    EACH_TASK(task, tasks)
        if (task->shared && task->state == NEW && !task->capturing && !wait_for_sharers(task))
            return false;
    EACH_TASK(task, tasks)
        if (!job && !admit(task, may_run_here))
            return false;
    EACH_TASK(task, tasks)
        if (!look_ahead(task, may_run_here))
            return false;

    bool ok = true;
    Member *members[count], *escort = NULL;
    serials++;
    EACH_TASK(task, tasks) {
        members[i_] = (Member *)Py_XNewRef((PyObject *)task->member);
        ok &= note(task, serials);
    }
    struct frame frame = {tasks, innermost};
    innermost = &frame;
    EACH_TASK(task, tasks)
        ok = ok && is_undisputed(task) && take_turn(task) && order_stream(task);
    EACH_TASK(task, tasks)
        if (ok && !job && !escort && needs_escort(task))
            escort = task->member;

    if (ok && job) { /* it has its own idea of which errors are final */
        ok = succeeded(PyObject_CallNoArgs(job));
        seal(TASK_OF(tasks, 0));
    } else if (ok && !escort) {
        ok = run(tasks);
    } else if (!ok || !ask(escort, "escort", tasks, NULL)) {
        ok = give_up(tasks, NOTED);
    }
    innermost = frame.outer;
    for (Py_ssize_t i = 0; i < count; i++)
        if (members[i]) {
            members[i]->inside--;
            Py_DECREF(members[i]);
        }
    EACH_TASK(task, tasks)
        ok = ok && (!task->sharers || make_sharers_wait(task));
    return ok;
}

/* An engine calls this now and then while a launch of this thread waits inside it. */
bool look_around(void)
{
    Task *task = innermost ? TASK_OF(innermost->tasks, 0) : NULL;
    return !task || !task->member || !task->sequence || ask(task->member, "look_around", innermost->tasks, NULL);
}

/* ---- What Python sees ---- */

static PyObject *py_look_around(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return look_around() ? Py_NewRef(Py_None) : NULL;
}

/* commit(tasks, will_wait): returns whether there is something to wait for, or to raise. */
static PyObject *py_commit(FAST_ARGUMENTS)
{
    if (!expect(n, 2) || PyTuple_Size(args[0]) < 1 || !commit(args[0], args[1] == Py_True, NULL))
        return NULL;
    Task *task;
    EACH_TASK(task, args[0])
        if (task->blocks && (task->state != DONE || task->failure))
            Py_RETURN_TRUE;
    Py_RETURN_FALSE;
}

static PyObject *py_run(PyObject *module, PyObject *tasks)
{
    (void)module;
    return run(tasks) ? Py_NewRef(Py_None) : NULL;
}

PyObject *commit_empty(PyObject *member, PyObject *queue, PyObject *after, PyObject *job)
{
    PyObject *nothing = PyTuple_New(0);
    Task *task = nothing ? new_task(member, queue, nothing) : NULL;
    PyObject *tasks = task ? PyTuple_Pack(1, task) : NULL;
    bool ok = tasks != NULL;
    for (Py_ssize_t i = 0; ok && after && i < PyTuple_Size(after); i++)
        ok = add_task(&task->waits, TASK_OF(after, i));
    if (ok)
        task->here = job != NULL;
    if (!ok || !commit(tasks, false, job))
        Py_CLEAR(task);
    Py_XDECREF(tasks);
    Py_XDECREF(nothing);
    return (PyObject *)task;
}

/* mark(queue, after): a task that is over when the queue's earlier work and those tasks are. */
static PyObject *py_mark(FAST_ARGUMENTS)
{
    return expect(n, 2) ? commit_empty(NULL, args[0], args[1], NULL) : NULL;
}

/* exclusively(member, queue, job): calls `job` while no other thread launches on the member. */
static PyObject *py_exclusively(FAST_ARGUMENTS)
{
    return expect(n, 3) ? commit_empty(args[0], args[1], NULL, args[2]) : NULL;
}

/* is_launching(task or member): whether this thread is in the middle of that, or of one of its. */
static PyObject *py_is_launching(PyObject *module, PyObject *what)
{
    (void)module;
    Task *task;
    for (struct frame *frame = innermost; frame; frame = frame->outer)
        EACH_TASK(task, frame->tasks)
            if ((PyObject *)task == what || (PyObject *)task->member == what)
                Py_RETURN_TRUE;
    Py_RETURN_FALSE;
}

static PyObject *py_latest_serial(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return PyLong_FromSsize_t(serials);
}

PyMethodDef launch_functions[] = {
    {"commit", FAST(py_commit), NULL},
    {"run", py_run, METH_O, NULL},
    {"mark", FAST(py_mark), NULL},
    {"exclusively", FAST(py_exclusively), NULL},
    {"is_launching", py_is_launching, METH_O, NULL},
    {"look_around", py_look_around, METH_NOARGS, NULL},
    {"steps_in_order", steps_in_order, METH_O, NULL},
    {"latest_serial", py_latest_serial, METH_NOARGS, NULL},
    {0},
};
