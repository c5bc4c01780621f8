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

/* ---- Before anything is noted, an obstacle or an error does no harm ---- */

static bool is_any_launching(const struct tasks *list)
{
    EACH(other, *list)
        if (launching(other))
            return true;
    return false;
}

bool must_await_turn(const Task *task)
{
    return task->after || task->awaits_room || is_any_launching(&task->waits) || is_any_launching(&task->turn) ||
           (task->comm && task->inputs.count && unverified_input(task));
}

static bool look_ahead(Task *task, bool may_run_here)
{
    CommState *comm = task->comm;
    if (comm && is_set(comm->holder) && launching(comm->holder) &&
        !add_task(&task->waits, comm->holder))
        return false;
    if (!task->capturing && !find_predecessors(task))
        return false;
    if (task->in_turn && !keep_behind_deferred(task))
        return false;
    task->obstacles |= (comm && task->failure ? GARBAGE : 0) | (innermost && must_await_turn(task) ? NESTED : 0);
    /* A call on the CPU that will be waited for skips the stream, if nothing is ahead of it. */
    task->here |= may_run_here && !task->waits.count && !task->turn.count && !task->queue->oldest &&
                  !(comm && is_set(comm->last) && comm->last->state != DONE);
    return task->here || task->capturing || take_event(task);
}

/* ---- From here on the task must be sealed, come what may ---- */

/* Whether a collective shares an NCCL group with the next one in that direction. On other engines,
 * whose routes differ, any two collectives of a group count. */
static bool is_fused(Task *task, Py_ssize_t index, int direction)
{
    const Plan *plan = CALL_OF(task, index)->plan;
    if (task->comm->exchanges_checks) /* each call then runs by itself */
        return false;
    for (index += direction; !plan->transfer && index >= 0 && index < LENGTH(task->calls); index += direction) {
        const Plan *next = CALL_OF(task, index)->plan;
        if (!next->leaf)
            return !next->transfer &&
                   (!task->comm->rank_log->like_nccl || (plan->steps->fusable && next->steps->fusable));
    }
    return false;
}

/* Gives a call its number, and tells history and the other ranks. */
static void number(Task *task, Py_ssize_t index)
{
    CommState *comm = task->comm;
    Call *call = CALL_OF(task, index);
    Plan *plan = call->plan;
    task->sequence = call->sequence = ++comm->issued;
    comm->hidden += plan->hidden;
    PyList_SetItem(comm->log, task->sequence % ENTRIES, Py_NewRef((PyObject *)plan));
    PyList_SetItem(comm->sites, task->sequence % ENTRIES, Py_NewRef(call->site));
    if (is_set(comm->rank_log))
        publish_call(comm, call, is_fused(task, index, -1) * FUSED_BEFORE | is_fused(task, index, 1) * FUSED_AFTER);
}

static bool note(Task *task, Py_ssize_t serial)
{
    CommState *comm = task->comm;
    task->state = NOTED;
    task->serial = serial;
    if (comm)
        assign(&comm->holder, task);
    if (task->capturing) { /* nothing runs now, and pynccl will not hear when it does */
        if (comm && is_set(comm->rank_log))
            comm->rank_log->progress->captured = true;
        return true;
    }
    for (Py_ssize_t i = 0, count = comm ? LENGTH(task->calls) : 0; i < count; i++)
        if (!CALL_OF(task, i)->plan->leaf)
            number(task, i);
    return note_on_buffers(task);
}

/* Whether the other ranks have nothing against the calls that have just been published. */
static bool is_undisputed(Task *task)
{
    CommState *comm = task->comm;
    if (!comm || !(task->sequence || task->capturing) || !is_set(comm->rank_log))
        return true;
    /* A rank that halts posts a notice and then looks for calls in flight. This one has published
     * its call and now looks for notices. With a fence on each side, at least one sees the other. */
    if (comm->rank_log->like_nccl)
        atomic_thread_fence(memory_order_seq_cst);
    bool is_disputed = comm->rank_log->disputed_number || (comm->rank_log->like_nccl && comm->rank_log->alarm->notices);
    return !is_disputed || succeeded(HOOK(verify, task));
}

/* Waits on the CPU for predecessors that other threads are still launching, since those have no
 * event yet. They were all noted earlier, so such waits can never form a circle. */
static bool take_turn(Task *task)
{
    if (must_await_turn(task) && !succeeded(HOOK(await_turn, task)))
        return false;
    clear_tasks(&task->turn);
    Py_CLEAR(task->after);
    return true;
}

/* The host engine lets a stream go on by itself after a failure, so it has to be told whose results
 * a task sends. On other engines CommState.fail gets there first. */
static void name_sources(const Task *task, const Engine *engine, Py_ssize_t search)
{
    EACH(input, task->inputs) {
        if (input->named == search) /* many chains of copies may lead to one task */
            continue;
        input->named = search;
        const Engine *source = input->comm ? input->comm->engine : NULL;
        if (!source)
            name_sources(input, engine, search); /* a copy */
        else if (source != engine && source->pyncclHostDependOn && source->comm)
            engine->pyncclHostDependOn(engine->comm, source->comm, (uint64_t)input->sequence);
    }
}

static bool order_stream(Task *task)
{
    CommState *comm = task->comm;
    if (!task->event)
        return true;
    if (comm && comm->engine->pyncclHostDependOn && comm->engine->comm)
        name_sources(task, comm->engine, new_search());
    /* A communicator runs its calls in order, also when it moves to another stream. */
    if (comm && is_set(comm->last) && !wait_for(task, comm->last))
        return false;
    EACH(other, task->waits)
        if (other->state == QUEUED && other->queue != task->queue && !wait_for_event(task->queue, other))
            return false;
    return true;
}

static PyObject *take_exception(void)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    if (traceback)
        PyException_SetTraceback(error, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return error;
}

/* A launch has broken off, and the other ranks are now out of step. Python fails what it touched,
 * and may return a better exception. Only then are the tasks that are in `state` sealed. */
bool give_up(PyObject *tasks, int state)
{
    PyObject *error = take_exception(), *raised = NULL;
    bool failed_all = true;
    Task *task;
    EACH_TASK(task, tasks) {
        PyObject *better = NULL;
        for (int attempt = 0; task->queue && !better && attempt < 8; attempt++) /* Ctrl-C, again */
            if (!(better = HOOK(break_off, task, error))) {
                Py_XDECREF(raised);
                raised = take_exception();
                PyException_SetContext(raised, Py_NewRef(error));
            }
        failed_all &= better || !task->queue;
        if (!raised)
            raised = Py_XNewRef(better);
        Py_XDECREF(better);
    }
    EACH_TASK(task, tasks)
        if (failed_all && task->state == state) { /* else it would count as done, and good */
            if (!task->comm && !order_stream(task)) /* its stream lives on, and may rely on a `wait_for` */
                PyErr_Clear();
            clear_tasks(&task->waits); /* its stream may not have been told to wait for them */
            clear_tasks(&task->turn);
            if (!seal(task))
                PyErr_Clear(); /* the device is broken, and says so again when it is next asked */
        }
    if (!raised)
        raised = Py_NewRef(error);
    PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(raised)), raised, PyException_GetTraceback(raised));
    Py_DECREF(error);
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
    EACH_TASK(task, tasks)
        if (task->pinned)
            copy_pinned(task, BEFORE);
    bool ok = run_steps(tasks);
    EACH_TASK(task, tasks)
        ok = ok && seal(task);
    return ok || give_up(tasks, RUNNING);
}

/* Takes noted tasks to their streams. `job`, if any, runs in place of their steps. */
static bool proceed(PyObject *tasks, PyObject *job)
{
    Task *task;
    bool ok = true, guarded = false;
    EACH_TASK(task, tasks)
        ok = ok && take_turn(task) && order_stream(task);
    if (ok && job) { /* it has its own idea of which errors are final */
        ok = succeeded(PyObject_CallNoArgs(job));
        seal(TASK_OF(tasks, 0));
        return ok;
    }
    EACH_TASK(task, tasks)
        guarded |= ok && task->comm && (is_set(task->comm->tracer) || may_block(task));
    if (ok && !guarded)
        return run(tasks);
    return (ok && succeeded(HOOK(run_guarded, tasks))) || give_up(tasks, NOTED);
}

/* The part of a launch during which this thread counts as inside it, and inside its communicators. */
bool carry_out(PyObject *tasks, PyObject *job)
{
    CommState *comms[LENGTH(tasks)];
    Task *task;
    EACH_TASK(task, tasks)
        if ((comms[i_] = (CommState *)Py_XNewRef((PyObject *)task->comm)))
            comms[i_]->inside++;
    struct frame frame = {tasks, innermost};
    innermost = &frame;

    bool ok = true, is_new = !TASK_OF(tasks, 0)->resumed;
    EACH_TASK(task, tasks)
        ok = ok && (!is_new || is_undisputed(task));
    int later = ok && is_new && should_defer(tasks) ? defer(tasks) : 0;
    if (!ok || later < 0) /* if Ctrl-C came after a launcher had taken them up, that one seals them */
        ok = give_up(tasks, is_new && TASK_OF(tasks, 0)->resumed ? SEAL_NONE : NOTED);
    else if (!later)
        ok = proceed(tasks, job);

    innermost = frame.outer;
    EACH_TASK(task, tasks)
        if (comms[i_]) {
            comms[i_]->inside--;
            Py_DECREF(comms[i_]);
        }
    return ok;
}

static Py_ssize_t serials;

static int note_and_carry_out(PyObject *tasks, bool may_run_here, PyObject *job)
{
    Task *task;
    EACH_TASK(task, tasks)
        if (!look_ahead(task, may_run_here))
            return -1;
    if (has_obstacles(tasks))
        return 0;
    bool ok = true;
    serials++;
    EACH_TASK(task, tasks)
        ok &= note(task, serials);
    return (ok ? carry_out(tasks, job) : give_up(tasks, NOTED)) ? 1 : -1;
}

/* Whether another library may read its result once the call returns, while a signature may still
 * show that to be wrong, or just has. */
static bool is_seen_too_soon(const Task *task)
{
    if (task->state == DONE) /* it has ended while another task of the launch was waited for */
        return task->signature_room && task->failure;
    return (task->signatures || task->inputs.count) && signed_tasks &&
           (task->borrows || task->shared || task->queue->exposed);
}

/* Unless the caller `may_wait`, a launch that could block is deferred to another thread. */
int commit(PyObject *tasks, bool may_wait)
{
    Task *task = TASK_OF(tasks, 0);
    bool may_run_here = may_wait && LENGTH(tasks) == 1 && task->blocks && !task->queue->runtime->context;
    bool may_defer = !may_wait;
    EACH_TASK(task, tasks)
        may_defer &= !task->urgent;
    EACH_TASK(task, tasks) {
        task->may_defer = may_defer;
        if (!look_for_obstacles(task, may_run_here))
            return -1;
    }
    if (has_obstacles(tasks))
        return 0;
    EACH_TASK(task, tasks)
        if (task->sharers && !wait_for_sharers(task))
            return -1;
    int launched = note_and_carry_out(tasks, may_run_here, NULL);
    EACH_TASK(task, tasks)
        if (launched > 0 && task->sharers && !make_sharers_wait(task))
            return -1;
    EACH_TASK(task, tasks)
        if (launched > 0 && !task->blocks && may_wait && is_seen_too_soon(task) &&
            !succeeded(HOOK(await_signatures, task)))
            return -1;
    return launched;
}

/* Launches a task without calls, and takes over the reference to it. None if it would be NESTED. */
static PyObject *commit_empty(Task *task, PyObject *job)
{
    PyObject *tasks = task ? PyTuple_Pack(1, task) : NULL;
    int launched = tasks ? note_and_carry_out(tasks, false, job) : -1;
    PyObject *result = launched < 0 ? NULL : Py_NewRef(launched ? (PyObject *)task : Py_None);
    Py_XDECREF(tasks);
    Py_XDECREF((PyObject *)task);
    return result;
}

static Task *empty_task(PyObject *comm, PyObject *queue)
{
    PyObject *nothing = PyTuple_New(0);
    Task *task = nothing ? new_task(comm, queue, nothing) : NULL;
    Py_XDECREF(nothing);
    return task;
}

/* A task that is over when the queue's earlier work and the tasks `after` are. `in_turn`: that work
 * includes the deferred launches, and the mark may be deferred behind them. A launch that marks its
 * own progress must not ask for that. */
PyObject *mark(PyObject *object, PyObject *after, bool in_turn)
{
    const Queue *queue = (Queue *)object;
    Task *task = empty_task(NULL, object);
    for (Py_ssize_t i = 0; task && after && i < LENGTH(after); i++)
        if (!add_task(&task->waits, TASK_OF(after, i)))
            Py_CLEAR(task);
    if (task) {
        task->in_turn = in_turn;
        task->awaits_room = in_turn && !has_room(queue, LAUNCH_COST);
        task->may_defer = in_turn && !queue->exposed && LENGTH(deferred) < MOST_DEFERRED;
    }
    return commit_empty(task, NULL);
}

/* An engine calls this now and then while a launch of this thread waits inside it. */
bool look_around(void)
{
    Task *task = innermost ? TASK_OF(innermost->tasks, 0) : NULL;
    return !task || !task->comm || !task->sequence || succeeded(HOOK(look_around, innermost->tasks));
}

/* ---- What Python sees ---- */

static PyObject *py_look_around(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return look_around() ? Py_NewRef(Py_None) : NULL;
}

/* commit(tasks, may_wait): whether they were launched. If not, some have obstacles. */
static PyObject *py_commit(FAST_ARGUMENTS)
{
    int launched = expect(n, 2) ? commit(args[0], args[1] == Py_True) : -1;
    return launched < 0 ? NULL : PyBool_FromLong(launched);
}

static PyObject *py_run(PyObject *module, PyObject *tasks)
{
    (void)module;
    return run(tasks) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_mark(FAST_ARGUMENTS) { return expect(n, 3) ? mark(args[0], args[1], args[2] == Py_True) : NULL; }

/* exclusively(comm, queue, job): calls `job` while no other thread launches on the communicator. */
static PyObject *py_exclusively(FAST_ARGUMENTS)
{
    Task *task = expect(n, 3) ? empty_task(args[0], args[1]) : NULL;
    if (task)
        task->here = true, task->obstacles = 0;
    return task ? commit_empty(task, args[2]) : NULL;
}

/* is_launching(task or comm): whether this thread is in the middle of that, or of one of its. */
static PyObject *py_is_launching(PyObject *module, PyObject *what)
{
    (void)module;
    Task *task;
    for (struct frame *frame = innermost; frame; frame = frame->outer)
        EACH_TASK(task, frame->tasks)
            if ((PyObject *)task == what || (PyObject *)task->comm == what)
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
    {"latest_serial", py_latest_serial, METH_NOARGS, NULL},
    {0},
};
