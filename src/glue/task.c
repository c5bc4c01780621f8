/* A task's life:
 *
 *     NEW      made from calls
 *     NOTED    its buffers and its communicator know of it       (launch.c)
 *     RUNNING  its steps are being issued                        (run.c)
 *     QUEUED   an event follows them, and its queue holds it     (seal)
 *     DONE     the event has fired, and its verdict is final     (retire)
 */
#include "core.h"

PyTypeObject *TaskType;

/* ---- Lists of tasks ---- */

bool add_task(struct tasks *list, Task *task)
{
    EACH(known, *list)
        if (known == task)
            return true;
    if (!list->at) {
        list->at = list->few;
        list->capacity = sizeof list->few / sizeof *list->few;
    } else if (list->count == list->capacity) {
        Task **grown = malloc(2 * (size_t)list->capacity * sizeof *grown);
        if (!grown)
            return PyErr_NoMemory();
        memcpy(grown, list->at, (size_t)list->count * sizeof *grown);
        if (list->at != list->few)
            free(list->at);
        list->at = grown;
        list->capacity *= 2;
    }
    list->at[list->count++] = (Task *)Py_NewRef((PyObject *)task);
    return true;
}

void drop_task(struct tasks *list, int index)
{
    Task *task = list->at[index];
    list->at[index] = list->at[--list->count];
    Py_DECREF(task);
}

/* Adds a task, and keeps the list short: a stream runs in order, so of two tasks on it the later
 * stands for both. One that is still being launched will come after all that are queued. */
bool keep_latest(struct tasks *list, Task *task)
{
    for (int i = list->count - 1; i >= 0; i--) {
        Task *known = list->at[i];
        bool comparable = known->state == QUEUED && known->queue == task->queue && !task->here;
        if (known == task || (comparable && task->state == QUEUED && known->ticket > task->ticket))
            return true;
        if (comparable || known->state == DONE)
            drop_task(list, i);
    }
    return add_task(list, task);
}

void clear_tasks(struct tasks *list)
{
    while (list->count)
        drop_task(list, list->count - 1);
    if (list->at != list->few)
        free(list->at);
    list->at = NULL;
}

PyObject *tasks_as_tuple(const struct tasks *list)
{
    PyObject *found = PyList_New(0); /* made first: that can run the collector, and so anything */
    EACH(task, *list)
        if (found && PyList_Append(found, (PyObject *)task))
            Py_CLEAR(found);
    PyObject *tuple = found ? PyList_AsTuple(found) : NULL;
    Py_XDECREF(found);
    return tuple;
}

/* ---- Making one ---- */

static bool take_stock(Task *task, PyObject *object, const struct side *side, bool written, bool recorded)
{
    if (object == Py_None)
        return true;
    Buffer *buffer = Py_TYPE(object) == BufferType ? (Buffer *)object : NULL;
    task->borrows |= !buffer || Py_TYPE(buffer->owner) != LeaseType;
    if (!buffer) { /* its shape, dtype and flags can be assigned to while its call is in a group */
        task->obstacles |= !recorded || side_of(object).layout == side->layout ? 0 : CHANGED;
        return true;
    }
    Allocation *allocation = side->allocation;
    task->blocks |= allocation && allocation->lent && task->queue->implicit;
    if (allocation && !(written && side->stop - side->start >= allocation->nbytes)) {
        task->obstacles |= is_set(allocation->damage) ? SPOILT : 0;
        EACH(writer, allocation->writers)
            task->obstacles |= writer->failure ? SPOILT : 0;
    }
    return find_sharers(task, buffer);
}

static uint64_t this_thread(void)
{
    static uint64_t threads;
    static _Thread_local uint64_t number;
    return number ? number : (number = ++threads);
}

static void take_staging(Task *task, Call *call)
{
    const Staging *staging = call->staging;
    call->scratch_at = task->staging_bytes;
    call->pinned_at = task->pinned_bytes;
    task->staging_bytes += staging->nbytes;
    task->pinned_bytes += is_set(staging->cpu_steps) ? staging->nbytes : 0;
    task->cost += is_set(staging->steps) ? staging->steps->cost : 0;
    task->downloads |= staging->downloads;
}

static void count_signatures(Task *task, const Plan *plan, bool *fusing)
{
    const Steps *steps = plan->steps;
    bool has_sum = !plan->transfer && !steps->among_neighbours && !(*fusing && steps->fusable);
    *fusing = plan->transfer ? *fusing : steps->fusable && !task->comm->exchanges_checks;
    task->signature_room += has_sum + steps->transfer_count;
    task->cost += has_sum * (LAUNCH_COST + NCCL_LAUNCH_COST) + steps->transfer_count;
}

static bool take_calls(Task *task, PyObject *calls)
{
    bool on_nccl = task->comm && task->queue->runtime->context, fusing = false;
    if (!PyTuple_Check(calls))
        return PyErr_Format(PyExc_TypeError, "expected a tuple of calls");
    assign(&task->calls, calls);
    task->in_turn = LENGTH(calls) > 0;
    task->cost = LAUNCH_COST;
    task->thread = this_thread();
    task->kind = mix(1, task->thread);
    for (Py_ssize_t i = 0, count = LENGTH(calls); i < count; i++) {
        Call *call = CALL_OF(task, i);
        const Plan *plan = call->plan;
        if (!take_stock(task, call->source, &call->in, false, is_set(call->comm)) ||
            !take_stock(task, call->target, &call->out, true, is_set(call->comm)))
            return false;
        if (is_set(call->staging))
            take_staging(task, call);
        task->blocks |= call->blocks;
        call->index = i;
        if (plan->leaf)
            continue;
        task->obstacles |= (plan->to_self ? TO_SELF : 0) | (call->captured ? CAPTURING : 0);
        if (plan->steps->scratch_bytes > task->plan_bytes)
            task->plan_bytes = (plan->steps->scratch_bytes + 255) / 256 * 256;
        task->cost += plan->steps->cost - (!i ? LAUNCH_COST : plan->steps->fusable ? LAUNCH_COST - 1 : 0);
        if (on_nccl && (!i || !plan->steps->fusable))
            task->cost += plan->steps->round_count * NCCL_LAUNCH_COST;
        if (on_nccl && task->comm->signers && !task->capturing)
            count_signatures(task, plan, &fusing);
        task->kind = mix(task->kind + 1, (uint64_t)plan->serial);
    }
    return true;
}

/* Takes what memory the communicator has. A CUDA graph needs its own. */
static void take_memory(Task *task, const CommState *comm)
{
    Py_ssize_t nbytes = task->plan_bytes + task->staging_bytes;
    Buffer *scratch = comm->scratch, *pinned = comm->pinned;
    if (nbytes && is_set(scratch) && scratch->nbytes >= nbytes)
        assign(&task->scratch, scratch);
    if (task->pinned_bytes && is_set(pinned) && Py_REFCNT((PyObject *)pinned) == 1 && pinned->nbytes >= task->pinned_bytes)
        assign(&task->pinned, pinned);
    if ((nbytes && !task->scratch) || (task->pinned_bytes && !task->pinned) || !take_signatures(task))
        task->obstacles |= NO_MEMORY;
}

Task *new_task(PyObject *comm, PyObject *queue, PyObject *calls)
{
    Task *task = (Task *)PyType_GenericAlloc(TaskType, 0);
    if (!task)
        return NULL;
    assign(&task->comm, is_set(comm) ? comm : NULL);
    assign(&task->queue, queue);
    int capturing = task->comm ? is_capturing(task->queue) : 0;
    task->capturing = capturing > 0;
    task->obstacles = task->capturing ? CAPTURING : 0;
    /* On a worker thread, "the thread's own stream" would mean another one. */
    bool moved = task->comm && !capturing && task->queue->stream == (void *)PER_THREAD_STREAM;
    if (moved)
        assign(&task->queue, task->comm->queue);
    task->urgent = task->queue->exposed || (task->comm && task->comm->engine->main_only);
    if (capturing < 0 || (moved && !join(task, queue, true)) || !take_calls(task, calls))
        Py_CLEAR(task);
    else if (task->comm && !capturing)
        take_memory(task, task->comm);
    return task;
}

/* ---- Ending one ---- */

/* Whether the library is sure that nothing has failed in the background. */
bool is_healthy(CommState *comm)
{
    Engine *engine = comm->engine;
    int error = 0;
    if (is_set(comm->rank_log) && (comm->rank_log->alarm->fault || comm->rank_log->alarm->notices))
        return false;
    if (engine->troubled || !engine->ncclCommGetAsyncError)
        return !engine->troubled;
    return engine->comm && !engine->ncclCommGetAsyncError(engine->comm, &error) && !error;
}

/* Waiting for a stream raises the failures on it, until the user has moved on from them. */
static void remember_failure(Task *task, PyObject *failure)
{
    if (!task->behind && is_set(failure) && ((Failure *)failure)->acknowledged >= (double)task->serial)
        task->behind = Py_NewRef(failure);
}

static void drop_calls(Task *task)
{
    task->downloads = false;
    Py_CLEAR(task->pinned);
    Py_CLEAR(task->calls);
}

/* Gives the verdict, and lets go of everything that the launch needed. */
static void finish(Task *task)
{
    CommState *comm = task->comm;
    Queue *queue = task->queue;
    if (comm && task->sequence > comm->good) {
        if (!is_set(comm->failure))
            comm->good = task->sequence;
        else if (!task->failure)
            task->failure = Py_NewRef(comm->failure);
        if (is_set(comm->rank_log))
            comm->rank_log->progress->good = (uint64_t)comm->good;
    }
    EACH(input, task->inputs)
        if (!task->failure)
            task->failure = Py_XNewRef(input->failure);
    if (task->event) {
        remember_failure(task, task->failure);
        remember_failure(task, queue->failure);
        EACH(other, task->waits)
            remember_failure(task, other->behind);
        assign(&queue->failure, task->behind ? task->behind : Py_None);
        queue->runtime->spare_events[queue->runtime->spare_count++] = task->event;
        task->event = NULL;
    }
    task->state = DONE;
    clear_tasks(&task->waits);
    clear_tasks(&task->inputs);
    clear_tasks(&task->turn);
    if (task->failure || !task->downloads)
        drop_calls(task); /* from here on, finalizers may run */
    Py_CLEAR(task->comm);
    Py_CLEAR(task->queue);
    Py_CLEAR(task->scratch);
    drop_signatures(task);
    Py_CLEAR(task->batch);
    Py_CLEAR(task->after);
}

/* Ends the launch of a task, whether or not its steps were issued. */
bool seal(Task *task)
{
    static Py_ssize_t tickets;
    Queue *queue = task->queue;
    if (!task->event) {
        finish(task);
        return true;
    }
    bool ok = record_event(task);
    if (!queue->oldest) /* a busy queue stays alive, and with it all that its tasks hold */
        ok &= !PySet_Add(queue->runtime->busy, (PyObject *)queue);
    *(queue->oldest ? &queue->newest->next : &queue->oldest) = task;
    queue->newest = (Task *)Py_NewRef((PyObject *)task);
    queue->load += task->cost;
    task->ticket = ++tickets;
    task->state = QUEUED;
    if (task->comm)
        assign(&task->comm->last, task);
    /* The pool may now hand its own memory on: the task is noted there, for the next user. */
    Py_CLEAR(task->scratch);
    if (!task->borrows)
        Py_CLEAR(task->calls);
    return ok;
}

static Task *first_in_flight(const struct tasks *list)
{
    EACH(task, *list)
        if (task->state == QUEUED)
            return task;
    return NULL;
}

/* The event of `last` has fired, so it is over, and so is everything that it waited for: no more.
 * Other threads can run between two turns of the loop, so each turn looks afresh. */
static bool retire(Task *last)
{
    bool ok = true;
    CommState *asked = NULL;
    Py_INCREF((PyObject *)last);
    while (ok && last->state == QUEUED) {
        Queue *queue = last->queue;
        Task *task = queue->oldest, *earlier = first_in_flight(&task->waits);
        if (earlier) {
            ok = retire(earlier);
        } else if (task->comm && task->comm != asked && !is_set(task->comm->failure)) {
            /* An event also fires after a failure, so the library is asked second. */
            assign(&asked, task->comm);
            ok = is_healthy(asked) || succeeded(HOOK(review, asked));
        } else if (task->signatures && !is_set(task->comm->failure) && unverified_signature(task)) {
            assign(&asked, task->comm); /* it then fails */
            ok = succeeded(HOOK(review, asked));
        } else {
            queue->oldest = task->next;
            queue->load -= task->cost;
            if (!queue->oldest)
                PySet_Discard(queue->runtime->busy, (PyObject *)queue);
            finish(task);
            Py_DECREF(task);
        }
    }
    Py_XDECREF((PyObject *)asked);
    Py_DECREF(last);
    return ok;
}

int poll_task(Task *task)
{
    if (task->state != QUEUED)
        return task->state == DONE;
    int fired = has_fired(task);
    return fired > 0 && !retire(task) ? -1 : fired;
}

/* Retires as much as the stream has passed. Usually one query settles it. */
bool poll_queue(Queue *queue)
{
    int done = queue->oldest ? poll_task(queue->newest) : 1;
    if (!done)
        while (queue->oldest && queue->oldest != queue->newest && (done = poll_task(queue->oldest)) > 0)
            ;
    return done >= 0;
}

/* ---- What Python sees ---- */

/* Task(comm, queue, calls) */
static PyObject *task_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)type, (void)keywords;
    if (!expect(LENGTH(args), 3))
        return NULL;
    return (PyObject *)new_task(item_of(args, 0), item_of(args, 1), item_of(args, 2));
}

/* A task in flight is held by its queue, so this frees only new ones and those that are done. */
static void task_dealloc(Task *self)
{
    if (self->state == NEW && self->queue)
        finish(self);
    drop_calls(self);
    Py_XDECREF(self->failure);
    Py_XDECREF(self->behind);
    Py_XDECREF(self->sharers);
    PyObject_Free(self);
    Py_DECREF(TaskType);
}

static PyObject *task_poll(PyObject *self, PyObject *unused)
{
    (void)unused;
    int done = poll_task((Task *)self);
    return done < 0 ? NULL : PyBool_FromLong(done);
}

/* Gives it a failure, unless it has one or is done. */
static PyObject *task_spoil(PyObject *object, PyObject *failure)
{
    Task *self = (Task *)object;
    if (!self->failure && self->state != DONE)
        self->failure = Py_NewRef(failure);
    Py_RETURN_NONE;
}

/* Copies its results from pinned memory into their NumPy arrays, once, if it has ended well. */
static PyObject *task_deliver(PyObject *object, PyObject *unused)
{
    (void)unused;
    Task *self = (Task *)object;
    if (self->state == DONE && self->downloads) {
        self->downloads = false;
        copy_pinned(self, AFTER);
        drop_calls(self);
    }
    Py_RETURN_NONE;
}

/* join(queue, waits_in_turn): see sharing.c. */
static PyObject *task_join(PyObject *self, PyObject *const *args, Py_ssize_t n)
{
    return expect(n, 2) && join((Task *)self, args[0], args[1] == Py_True) ? Py_NewRef(Py_None) : NULL;
}

/* Whether it has found room for its signatures with its communicator. */
static PyObject *task_take_signatures(PyObject *self, PyObject *unused)
{
    (void)unused;
    return PyBool_FromLong(take_signatures((Task *)self));
}

static PyObject *get_tasks(PyObject *self, void *offset)
{
    return tasks_as_tuple((struct tasks *)((char *)self + (size_t)offset));
}

static PyObject *get_launching(PyObject *self, void *unused)
{
    (void)unused;
    return PyBool_FromLong(launching((Task *)self));
}

static PyObject *get_done(PyObject *self, void *unused)
{
    (void)unused;
    return PyBool_FromLong(((Task *)self)->state == DONE);
}

/* Whether it has ended well, and nothing is left to deliver. */
static PyObject *get_is_settled(PyObject *self, void *unused)
{
    (void)unused;
    return PyBool_FromLong(is_settled((Task *)self));
}

/* Whether another library can see some of its memory. */
static PyObject *get_is_shared(PyObject *self, void *unused)
{
    (void)unused;
    return PyBool_FromLong(((Task *)self)->borrows || ((Task *)self)->shared);
}

#define FIELD(kind, name) {#name, kind, offsetof(Task, name), READONLY, NULL}
#define WRITABLE(kind, name) {#name, kind, offsetof(Task, name), 0, NULL}
static PyMemberDef fields[] = {
    FIELD(T_OBJECT, comm), FIELD(T_OBJECT, queue), FIELD(T_OBJECT, calls), FIELD(T_OBJECT, sharers),
    FIELD(T_OBJECT, failure), FIELD(T_OBJECT, behind), FIELD(T_ULONGLONG, event),
    FIELD(T_PYSSIZET, serial), FIELD(T_PYSSIZET, ticket), FIELD(T_PYSSIZET, sequence),
    FIELD(T_PYSSIZET, cost), FIELD(T_ULONGLONG, kind), FIELD(T_ULONGLONG, thread),
    FIELD(T_ULONGLONG, launcher), FIELD(T_PYSSIZET, signature_room),
    FIELD(T_PYSSIZET, plan_bytes), FIELD(T_PYSSIZET, staging_bytes), FIELD(T_PYSSIZET, pinned_bytes),
    FIELD(T_BOOL, here), FIELD(T_BOOL, capturing), FIELD(T_BOOL, blocks), FIELD(T_BOOL, may_defer),
    FIELD(T_BOOL, awaits_room),
    FIELD(T_INT, obstacles), WRITABLE(T_INT, cleared), WRITABLE(T_OBJECT, scratch),
    WRITABLE(T_OBJECT, pinned), WRITABLE(T_OBJECT, after), WRITABLE(T_OBJECT, batch),
    WRITABLE(T_BOOL, awaits_sums), {0},
};

static PyGetSetDef properties[] = {
    {"waits", get_tasks, NULL, NULL, (void *)offsetof(Task, waits)},
    {"inputs", get_tasks, NULL, NULL, (void *)offsetof(Task, inputs)},
    {"turn", get_tasks, NULL, NULL, (void *)offsetof(Task, turn)},
    {"launching", get_launching, NULL, NULL, NULL},
    {"done", get_done, NULL, NULL, NULL},
    {"is_settled", get_is_settled, NULL, NULL, NULL},
    {"is_verified", get_is_verified, NULL, NULL, NULL},
    {"unverified_signature", get_unverified_signature, NULL, NULL, NULL},
    {"unverified_input", get_unverified_input, NULL, NULL, NULL},
    {"is_shared", get_is_shared, NULL, NULL, NULL},
    {0},
};

static PyMethodDef methods[] = {
    {"poll", task_poll, METH_NOARGS, NULL},
    {"spoil", task_spoil, METH_O, NULL},
    {"deliver", task_deliver, METH_NOARGS, NULL},
    {"take_signatures", task_take_signatures, METH_NOARGS, NULL},
    {"join", FAST(task_join), NULL},
    {0},
};

bool add_tasks(PyObject *module)
{
    static PyType_Slot slots[] = {
        {Py_tp_new, task_new}, {Py_tp_dealloc, task_dealloc}, {Py_tp_members, fields},
        {Py_tp_getset, properties}, {Py_tp_methods, methods}, {0},
    };
    static PyType_Spec spec = {"pynccl._glue.Task", sizeof(Task), 0, Py_TPFLAGS_DEFAULT, slots};
    return add_type(module, &spec, &TaskType);
}
