/* One round of a launch on MPI. Its transfers all run at once, beside one collective at a time of
 * each communicator. MPI moves data only while it is called, so waiting means polling.
 *
 * A round that is over within a moment never leaves C. Any other is handed to the hook `exchange`,
 * which calls `advance_round` again and again, and keeps the deadline in between. */
#include "mpi.h"

#include <sched.h>
#include <time.h>

static const double MOMENT = 0.05, SPIN = 1e-4, SLOW_YIELD = 1e-3, NO_YIELDS = 0.1, LONG_WAIT = 0.5; /* seconds */

struct round {
    double waited;
    size_t count, first_open;
    bool is_finalized;
    struct operation *fault; /* the first that has failed */
    struct operation operations[];
};

/* ---- Making one ---- */

static struct operation operation_of(const struct item *item)
{
    const struct step *step = item->step;
    struct operation operation = {
        .comm = item->engine->comm, .call = item->label, .in = item->source, .out = item->target,
        .site = is_set(item->call->site) ? bytes_of(item->call->site) : NULL,
        .kind = (int)step->kind, .type = (int)step->type, .op = item->op, .peer = (int)step->peer,
        .nbytes = item->count * mpi.widths[step->type], .tag = item->call->plan->transfer ? USERS_TAG : PLANS_TAG,
    };
    if (item->label)
        memcpy(&operation.signature, item->label, sizeof operation.signature);
    /* Ranks whose calls look alike may still have planned other steps, with counts that differ. */
    operation.signature = mix(operation.signature + 1, operation.nbytes);
    if (step->kind < SEND)
        operation.signature = mix(operation.signature, (uint64_t)(step->peer << 24 | step->op << 16 | step->type << 8 | step->kind));
    return operation;
}

static bool is_transfer(const struct operation *operation) { return operation->kind >= SEND; }

static struct operation *previous_of(struct operation *operation, struct operation *first)
{
    for (struct operation *other = operation; operation->nbytes > SHORT_TRANSFER && other-- > first;)
        if (other->peer == operation->peer && other->kind == operation->kind && other->tag == operation->tag &&
            other->comm == operation->comm && other->nbytes > SHORT_TRANSFER)
            return other;
    return NULL;
}

static bool has_requests(const struct round *round)
{
    for (size_t i = round->first_open; i < round->count; i++)
        if (round->operations[i].pending || round->operations[i].state == ON_THREAD)
            return true;
    return false;
}

/* A request cannot be taken back, so memory that MPI may still use is never freed. */
static void free_round(struct round *round)
{
    if (has_requests(round))
        return;
    for (size_t i = 0; i < round->count; i++)
        free(round->operations[i].message);
    free(round);
}

/* Fills in what depends on the other operations. Frees the round if that fails. */
static struct round *complete(struct round *round)
{
    struct operation *first = round->operations, *end = first + round->count;
    bool receives = false;
    for (struct operation *each = first; each < end; each++)
        receives |= each->kind == RECV && each->tag == USERS_TAG;
    for (struct operation *each = first; each < end; each++) {
        if (!is_transfer(each))
            continue;
        /* A user's send waits for its recv, so that what runs here runs on every backend. That costs
         * an answer, which is left out where the rank waits for another anyway. */
        each->synchronous = each->tag == USERS_TAG && !receives;
        each->previous = previous_of(each, first);
        if (!(each->message = malloc(message_bytes(each)))) {
            free_round(round);
            return (void *)PyErr_NoMemory();
        }
    }
    return round;
}

static struct round *new_round(size_t count)
{
    struct round *round = malloc(sizeof *round + count * sizeof *round->operations);
    if (!round)
        return (void *)PyErr_NoMemory();
    *round = (struct round){.count = count};
    return round;
}

/* ---- Running one. This needs no GIL. ---- */

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

/* Lets others run. On a busy machine a yield gives away a whole time slice, and a sleep does not. */
static void let_others_run(double time, double waited)
{
    static _Thread_local double no_yield_until;
    if (waited > LONG_WAIT || time < no_yield_until) {
        nanosleep(&(struct timespec){.tv_nsec = 50000}, NULL);
        return;
    }
    sched_yield();
    if (now() - time > SLOW_YIELD)
        no_yield_until = time + NO_YIELDS;
}

/* Advances each operation once. Returns a communicator whose thread is all there is to wait for. */
static struct mpi_comm *advance_all(struct round *round)
{
    struct operation *on_thread = NULL, *refused = NULL;
    bool must_poll = false, is_agreeing = false;
    for (size_t i = round->first_open; i < round->count && !round->fault; i++) {
        struct operation *each = &round->operations[i];
        if (each->state != FINISHED)
            (is_transfer(each) ? advance_transfer : advance_collective)(each);
        if (each->error || (each->state == MISMATCHED && !is_transfer(each)))
            round->fault = each;
        else if (each->state == MISMATCHED)
            refused = refused ? refused : each;
        else if (each->state == ON_THREAD)
            must_poll |= on_thread != NULL, on_thread = each;
        else if (each->state != FINISHED && each->state != WAITING)
            must_poll = true, is_agreeing |= !is_transfer(each);
        round->first_open += i == round->first_open && each->state == FINISHED;
    }
    /* The other ranks need this one to the end of an agreement, which may also tell them why. */
    if (!round->fault && !is_agreeing && !on_thread)
        round->fault = refused;
    return on_thread && !must_poll ? on_thread->comm : NULL;
}

/* Returns whether it is over, for better or worse, within a moment. */
static bool advance(struct round *round)
{
    int is_finalized = 0;
    mpi.Finalized(&is_finalized); /* any other call would then abort the process */
    round->is_finalized = is_finalized;
    double began = 0, time = 0;
    for (unsigned turn = 1; !is_finalized; turn++) {
        struct mpi_comm *comm = advance_all(round);
        if (round->fault || round->first_open == round->count)
            break;
        if (!comm && turn % 16 && time - began < SPIN) /* a look at the clock takes time too */
            continue;
        time = now();
        began = began ? began : time;
        if (time - began > MOMENT) {
            round->waited += time - began;
            return false;
        }
        if (comm)
            wait_for_thread(comm, MOMENT);
        else if (time - began >= SPIN)
            let_others_run(time, round->waited);
    }
    return true;
}

static bool advance_without_gil(struct round *round)
{
    PyThreadState *state = PyEval_SaveThread();
    bool is_over = advance(round);
    PyEval_RestoreThread(state);
    return is_over;
}

/* ---- The runner's part ---- */

static void drop_round(PyObject *capsule) { free_round(PyCapsule_GetPointer(capsule, NULL)); }

/* A list of `Operation` of _engines/base.py. Its last item is what `begin_round` takes. */
static PyObject *describe(const struct item *first, const struct item *end)
{
    PyObject *list = PyList_New(end - first);
    for (const struct item *item = first; list && item < end; item++) {
        struct operation operation = operation_of(item);
        PyObject *row = Py_BuildValue("OOOnnON", item->engine, item->task, item->call, (Py_ssize_t)item->stream,
                                      item->sequence, item->task->scratch ? (PyObject *)item->task->scratch : Py_None,
                                      PyBytes_FromStringAndSize((char *)&operation, sizeof operation));
        if (!row || PyList_SetItem(list, item - first, row))
            Py_CLEAR(list);
    }
    return list;
}

/* A signal that came during the first moment raises at the very start of the hook `exchange`, where
 * no `try` can catch it. So it is from here that Python hears of a round that MPI may still be in. */
static void give_up_begun(Engine *engine, PyObject *operations, PyObject *round)
{
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    for (int attempt = 0; attempt < 8 && !succeeded(HOOK(give_up_round, engine, operations, round)); attempt++)
        PyErr_Clear(); /* Ctrl-C, again */
    PyErr_Restore(type, error, traceback);
}

bool run_on_mpi(struct item *first, struct item *end)
{
    PyObject *begun = Py_NewRef(Py_None);
    if (!first->stream) {
        struct round *round = new_round((size_t)(end - first));
        for (size_t i = 0; round && i < round->count; i++)
            round->operations[i] = operation_of(first + i);
        Py_CLEAR(begun);
        if (!round || !complete(round))
            return false;
        if (advance_without_gil(round) && round->first_open == round->count) {
            free_round(round);
            return true;
        }
        begun = PyCapsule_New(round, NULL, drop_round);
    }
    PyObject *operations = begun ? describe(first, end) : NULL;
    bool ok = operations && succeeded(HOOK(exchange, first->engine, operations, begun));
    if (!ok && operations && begun != Py_None)
        give_up_begun(first->engine, operations, begun);
    Py_XDECREF(operations);
    Py_XDECREF(begun);
    return ok;
}

/* ---- What Python sees ---- */

/* begin_round(packed): a round of the operations that are joined in those bytes. */
static PyObject *begin_round(PyObject *module, PyObject *packed)
{
    (void)module;
    struct round *round = new_round((size_t)PyBytes_Size(packed) / sizeof(struct operation));
    if (!round)
        return NULL;
    memcpy(round->operations, bytes_of(packed), round->count * sizeof(struct operation));
    return complete(round) ? PyCapsule_New(round, NULL, drop_round) : NULL;
}

/* advance_round(round): whether it is over within a moment. */
static PyObject *advance_round(PyObject *module, PyObject *capsule)
{
    (void)module;
    struct round *round = PyCapsule_GetPointer(capsule, NULL);
    return round ? PyBool_FromLong(round->fault || advance_without_gil(round)) : NULL;
}

/* fault_of_round(round), once it is over: None, or `Fault` of _engines/mpi.py. */
static PyObject *fault_of_round(PyObject *module, PyObject *capsule)
{
    (void)module;
    struct round *round = PyCapsule_GetPointer(capsule, NULL);
    if (!round || round->first_open == round->count)
        return round ? Py_NewRef(Py_None) : NULL;
    const struct operation *fault = round->fault ? round->fault : round->operations;
    const struct transfer_message *sent = fault->state == MISMATCHED ? fault->message : NULL;
    return Py_BuildValue("niinnN", fault - round->operations, round->is_finalized ? -1 : fault->error, fault->peer,
                         (Py_ssize_t)fault->nbytes, (Py_ssize_t)(sent ? sent->nbytes : 0),
                         PyBytes_FromStringAndSize(sent ? (char *)sent->texts : "", sent ? sizeof sent->texts : 0));
}

/* give_up_round(round, seconds): whether MPI has requests of it, and whether a thread is still inside. */
static PyObject *give_up_round(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *capsule;
    double seconds;
    struct round *round = PyArg_ParseTuple(args, "Od", &capsule, &seconds) ? PyCapsule_GetPointer(capsule, NULL) : NULL;
    if (!round)
        return NULL;
    bool is_inside = false;
    Py_BEGIN_ALLOW_THREADS
    for (struct operation *each = round->operations; each < round->operations + round->count; each++)
        if (each->state == ON_THREAD) {
            each->comm->is_given_up = true;
            is_inside |= !wait_for_thread(each->comm, seconds);
        }
    Py_END_ALLOW_THREADS
    return Py_BuildValue("NN", PyBool_FromLong(has_requests(round)), PyBool_FromLong(is_inside));
}

PyMethodDef mpi_round_functions[] = {
    {"begin_round", begin_round, METH_O, NULL},
    {"advance_round", advance_round, METH_O, NULL},
    {"fault_of_round", fault_of_round, METH_O, NULL},
    {"give_up_round", give_up_round, METH_VARARGS, NULL},
    {0},
};
