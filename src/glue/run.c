/* The runner: it issues the steps of a launch, through the functions that Python looked up.
 *
 * Nothing is on a stream before its NCCL group ends, so a launch is run round by round. Plain
 * collectives share a round. A call of several rounds has them to itself, and the user's sends and
 * recvs go last, because there are no tags to keep them apart from a plan's own. The staging of all
 * the calls comes before the first round, and after the last. */
#include "core.h"

enum { NCCL_IN_PROGRESS = 7, NCCL_HOST_IMMEDIATE = 1, THREADS_PER_BLOCK = 256, MOST_BLOCKS = 1024 };

static const char *const NAMES[] = {
    "ncclAllReduce", "ncclReduce", "ncclReduceScatter", "ncclBroadcast", "ncclAllGather",
    "ncclGather", "ncclScatter", "ncclAlltoAll", "ncclSend", "ncclRecv",
    "cuMemcpyAsync", "cuMemsetAsync", "cuLaunchKernel", "cuLaunchKernel",
};

/* ---- One step. These need no GIL, and return the library's result. ---- */

static int call_nccl(struct item *item)
{
    const struct step *step = item->step;
    const Engine *engine = item->engine;
    void *in = item->source, *out = item->target, *comm = engine->comm, *stream = item->stream;
    size_t count = item->count;
    int type = (int)step->type, op = item->op, peer = item->peer;

    if (engine->pyncclHostLabel)
        engine->pyncclHostLabel(comm, item->label, (uint64_t)item->sequence);
    else if (!count && step->kind < SEND) /* NCCL drops it too, but may first refuse its NULLs */
        return 0;
    switch (step->kind) {
    case ALL_REDUCE: return engine->ncclAllReduce(in, out, count, type, op, comm, stream);
    case REDUCE: return engine->ncclReduce(in, out, count, type, op, peer, comm, stream);
    case REDUCE_SCATTER: return engine->ncclReduceScatter(in, out, count, type, op, comm, stream);
    case BROADCAST: return engine->ncclBroadcast(in, out, count, type, peer, comm, stream);
    case ALL_GATHER: return engine->ncclAllGather(in, out, count, type, comm, stream);
    /* Off the root one buffer is unused, but NCCL_CHECK_POINTERS refuses NULL for it. */
    case GATHER: return engine->ncclGather(in, out ? out : in, count, type, peer, comm, stream);
    case SCATTER: return engine->ncclScatter(in ? in : out, out, count, type, peer, comm, stream);
    case ALL_TO_ALL: return engine->ncclAlltoAll(in, out, count, type, comm, stream);
    case SEND: return engine->ncclSend(in, count, type, peer, comm, stream);
    default: return engine->ncclRecv(out, count, type, peer, comm, stream);
    }
}

static int launch_kernel(const Runtime *runtime, void *kernel, void *job, size_t threads, void *stream)
{
    /* So many blocks fill a GPU, and from 16 MiB each thread of the fold has four packets to load at once. */
    size_t blocks = (threads + THREADS_PER_BLOCK - 1) / THREADS_PER_BLOCK;
    return runtime->cuLaunchKernel(kernel, blocks < MOST_BLOCKS ? (unsigned)blocks : MOST_BLOCKS, 1, 1,
                                   THREADS_PER_BLOCK, 1, 1, 0, stream, (void *[]){job}, NULL);
}

static int call_device(const struct item *item)
{
    const struct step *step = item->step;
    const Runtime *runtime = item->task->queue->runtime;
    void *to = item->target, *stream = item->stream;
    size_t count = item->count;

    if (!count || (step->kind == COPY && to == item->source))
        return 0;
    if (step->kind == COPY)
        return runtime->cuMemcpyAsync(to, item->source, count, stream);
    if (step->kind == MEMSET)
        return step->width == 1   ? runtime->cuMemsetD8Async(to, (uint8_t)step->value, count, stream)
               : step->width == 2 ? runtime->cuMemsetD16Async(to, (uint16_t)step->value, count, stream)
                                  : runtime->cuMemsetD32Async(to, (uint32_t)step->value, count, stream);
    if (step->kind == ELEMENTWISE) {
        struct elementwise_job job = {to, item->source, count, step->value,
                                      (int)step->type, (int)step->peer, (int)step->op};
        size_t threads = (count + ELEMENTWISE_LANES - 1) / ELEMENTWISE_LANES;
        return runtime->elementwise_kernel ? launch_kernel(runtime, runtime->elementwise_kernel, &job, threads, stream)
                                           : runtime->pyncclHostElementwise(&job, stream);
    }

    size_t stride = item->second ? (uintptr_t)item->second - (uintptr_t)item->source : (size_t)step->stride;
    struct fold_job job = {to, item->source, count, stride, step->scale, (int)step->rows,
                           (int)step->type, (int)step->op, (int)step->prefixes};
    return runtime->fold_kernel ? launch_kernel(runtime, runtime->fold_kernel, &job, count, stream)
                                : runtime->pyncclHostFold(&job, stream);
}

/* ---- A batch: one local step, or the calls of one round that go to one library ---- */

/* The first error of a batch. */
struct outcome {
    void *library;
    const char *function;
    int code;
};

static bool passes(struct outcome *outcome, void *library, const char *function, int code)
{
    if (code && !outcome->code)
        *outcome = (struct outcome){library, function, code};
    return !code;
}

static bool nccl_passes(struct outcome *outcome, Engine *engine, const char *function, int code)
{
    return passes(outcome, engine, function, code == NCCL_IN_PROGRESS ? 0 : code);
}

static void issue(struct item *item, struct outcome *outcome)
{
    const struct step *step = item->step;
    Runtime *runtime = item->task->queue->runtime;
    Engine *engine = item->engine;
    bool pushed;
    if (!passes(outcome, runtime, "cuCtxPushCurrent", enter_device(runtime, &pushed)))
        return;
    if (!engine)
        passes(outcome, runtime, NAMES[step->kind], call_device(item));
    else if (!step->width || nccl_passes(outcome, engine, "ncclRedOpCreatePreMulSum",
                                         engine->ncclRedOpCreatePreMulSum(&item->op, &step->value,
                                             (int)step->type, NCCL_HOST_IMMEDIATE, engine->comm)))
        nccl_passes(outcome, engine, NAMES[step->kind], call_nccl(item));
    leave_device(runtime, pushed);
}

static bool issue_batch(struct item *first, struct item *end)
{
    struct outcome outcome = {0};
    Engine *engine = first->engine;
    Runtime *runtime = first->task->queue->runtime;
    bool grouped = end - first > 1, pushed = false;

    Py_BEGIN_ALLOW_THREADS
    grouped = grouped && passes(&outcome, runtime, "cuCtxPushCurrent", enter_device(runtime, &pushed)) &&
              nccl_passes(&outcome, engine, "ncclGroupStart", engine->ncclGroupStart());
    for (struct item *item = first; item < end && !outcome.code; item++)
        issue(item, &outcome);
    if (grouped) /* there is no way to cancel a group, and an open one would swallow later calls */
        nccl_passes(&outcome, engine, "ncclGroupEnd", engine->ncclGroupEnd());
    leave_device(runtime, pushed);
    Py_END_ALLOW_THREADS

    if (!check(outcome.library, outcome.function, outcome.code))
        return false;
    for (struct item *item = first; engine && item < end; item++)
        if (!item->engine->blocking && (item == first || item->engine != item[-1].engine) &&
            !succeeded(HOOK(settle, item->engine)))
            return false;
    for (struct item *item = first; engine && item < end; item++)
        if (item->step->width && !check(item->engine, "ncclRedOpDestroy",
                                        item->engine->ncclRedOpDestroy(item->op, item->engine->comm)))
            return false;
    return true;
}

/* ---- A launch ---- */

/* Where a step finds one of its buffers. The staging sees the user's arrays, and the plan their
 * staged copies. */
char *address_of(int64_t buffer, const Task *task, const Call *call, bool in_staging)
{
    const Staging *staging = is_set(call->staging) && !in_staging ? call->staging : NULL;
    char *scratch = task->scratch ? task->scratch->address : NULL;
    char *staged = scratch ? scratch + task->plan_bytes + call->scratch_at : NULL;
    switch (buffer) {
    case X: return staging && staging->x_at >= 0 ? staged + staging->x_at : call->in.address;
    case OUT: return staging && staging->out_at >= 0 ? staged + staging->out_at : call->out.address;
    case SCRATCH: return in_staging ? staged : scratch;
    case PINNED: return task->pinned ? task->pinned->address + call->pinned_at : NULL;
    default: return NULL;
    }
}

static const Steps *staging_steps(const Call *call)
{
    return is_set(call->staging) && is_set(call->staging->steps) ? call->staging->steps : NULL;
}

/* What is laid out: the staging before the plans, the plans, the staging after them. */
enum { PACKING = 1 << BEFORE, PLANS = 1 << TOGETHER, UNPACKING = 1 << AFTER, EVERYTHING = PACKING | PLANS | UNPACKING };

/* Appends the steps to `items`. `like` has what they share, and the stage at which they begin. */
static void add_items(const Steps *steps, int parts, struct item like, struct item *items, Py_ssize_t *count, bool signs)
{
    const Call *call = like.call;
    const struct step *step = (void *)bytes_of(steps->packed);
    bool in_staging = steps != call->plan->steps;
    Py_ssize_t repeats = in_staging ? 1 : call->plan->repeats;
    if (repeats < 0) /* a local copy has one plan for all sizes */
        repeats = call->out.stop - call->out.start;
    for (Py_ssize_t index = 0, length = LENGTH(steps->flat); index < length; index++, step++) {
        if (in_staging && !(parts & 1 << step->stage))
            continue;
        struct item *item = &items[*count];
        *item = like;
        item->steps = steps, item->step = step, item->index = index, item->position = (*count)++;
        item->engine = step->kind < COPY ? like.task->comm->engine : NULL;
        item->count = (size_t)(step->count * repeats), item->op = (int)step->op, item->peer = (int)step->peer;
        item->stage = !in_staging ? like.stage + step->stage : step->stage == BEFORE ? -1 : PY_SSIZE_T_MAX;
        char **addresses[] = {&item->target, &item->source, &item->second};
        const struct place places[] = {step->target, step->source, step->second};
        for (int k = 0; k < 3; k++) {
            char *base = places[k].buffer ? address_of(places[k].buffer, like.task, call, in_staging) : NULL;
            *addresses[k] = base ? base + places[k].offset : NULL;
        }
        if (signs && (step->kind == SEND || step->kind == RECV)) {
            item[1] = *item, item[1].position = (*count)++;
            sign_transfer(item);
        }
    }
}

static PyObject *calls_for(const Task *task, int parts) { return parts == PLANS ? task->batch : task->calls; }

/* Appends a task's steps to `items`, and returns how many rounds its collectives take. */
static Py_ssize_t lay_out(Task *task, int parts, struct item *items, Py_ssize_t *count, bool with_signatures)
{
    Py_ssize_t rounds = 0;
    struct item like = {.task = task, .stream = task->here ? NULL : task->queue->stream};
    bool fusing = false;
    struct signature *sum = NULL;
    PyObject *calls = calls_for(task, parts);
    for (Py_ssize_t i = 0; i < LENGTH(calls); i++) {
        like.call = (Call *)item_of(calls, i);
        const Plan *plan = like.call->plan;
        if (staging_steps(like.call))
            add_items(staging_steps(like.call), parts, like, items, count, false);
        if (plan->leaf || !(parts & PLANS))
            continue;
        bool is_fused = fusing && plan->steps->fusable;
        bool signs = with_signatures && task->signatures && like.call->sequence;
        Py_ssize_t first_round = rounds - is_fused;
        if (!plan->transfer) {
            rounds = first_round + plan->steps->round_count;
            fusing = plan->steps->fusable;
        }
        like.sequence = like.call->sequence;
        like.stage = first_round * PHASES;
        like.label = is_set(plan->label) ? bytes_of(plan->label) : NULL;
        if (signs && !plan->transfer && is_fused) {
            sign_fused(sum, &like);
        } else if (signs && !plan->transfer && !plan->steps->among_neighbours) {
            items[*count] = like, items[*count].position = *count;
            sum = sign_collective(&items[(*count)++]);
        }
        add_items(plan->steps, EVERYTHING, like, items, count, signs);
    }
    return rounds;
}

static bool is_staging(const struct item *item) { return item->steps != item->call->plan->steps; }

static uintptr_t library_of(const struct item *item)
{
    return item->engine ? (uintptr_t)item->engine->ncclGroupStart : 0;
}

static int compare(const void *first, const void *second)
{
    const struct item *a = first, *b = second;
    if (a->stage != b->stage)
        return a->stage < b->stage ? -1 : 1;
    if (library_of(a) != library_of(b))
        return library_of(a) < library_of(b) ? -1 : 1;
    return a->position < b->position ? -1 : 1;
}

static bool run_items(struct item *items, struct item *last, PyObject *tasks)
{
    Py_ssize_t spent = 0;
    for (struct item *first = items, *end; first < last; first = end) {
        end = first + 1;
        while (first->engine && end < last && end->stage == first->stage && library_of(end) == library_of(first))
            end++;
        /* A launch that is more than its queue's budget waits for its own beginning. */
        bool exhausted = spent >= BUDGET;
        spent = (exhausted ? 0 : spent) + LAUNCH_COST + (end - first - 1);
        if (first->engine && first->task->queue->runtime->context)
            spent += NCCL_LAUNCH_COST;
        bool stepwise = first->engine && first->engine->stepwise;
        for (Py_ssize_t i = 0; (exhausted || stepwise) && i < LENGTH(tasks); i++) {
            Task *task = TASK_OF(tasks, i);
            if (task->event && (stepwise || task->cost > BUDGET) && !succeeded(HOOK(catch_up, task)))
                return false;
        }
        /* Another thread may have aborted a communicator, and its handle is then off limits. */
        for (struct item *item = first; item < end; item++) {
            CommState *comm = item->task->comm;
            if (comm && !comm->open && !succeeded(HOOK(verify, item->task)))
                return false;
        }
        bool ok = first->step->kind == BOXES ? copy_boxes(first)
                  : first->engine && !library_of(first) ? run_on_mpi(first, end)
                                                        : issue_batch(first, end);
        bool is_sum = first->index < 0 && first->step->kind == ALL_REDUCE;
        if (!ok || (is_sum && first->task->awaits_sums && !await_sum(first)))
            return false;
    }
    return true;
}

/* At least as many as will be laid out. */
static Py_ssize_t count_steps(PyObject *tasks, int parts)
{
    Py_ssize_t total = 0;
    Task *task;
    EACH_TASK(task, tasks)
        for (Py_ssize_t i = 0, count = LENGTH(calls_for(task, parts)); i < count; i++) {
            const Call *call = (Call *)item_of(calls_for(task, parts), i);
            const Steps *steps = call->plan->steps;
            total += LENGTH(steps->flat) + (task->signatures ? 1 + steps->transfer_count : 0);
            total += staging_steps(call) ? LENGTH(staging_steps(call)->flat) : 0;
        }
    return total;
}

/* Puts the steps in the order in which they are issued, and returns how many there are. */
static Py_ssize_t arrange(PyObject *tasks, int parts, struct item *items, bool with_signatures)
{
    Py_ssize_t count = 0, rounds = 1;
    Task *task;
    EACH_TASK(task, tasks) {
        Py_ssize_t its_rounds = lay_out(task, parts, items, &count, with_signatures);
        rounds = its_rounds > rounds ? its_rounds : rounds;
    }
    bool sorted = true;
    for (Py_ssize_t i = 0; i < count; i++) {
        if (items[i].call->plan->transfer && !is_staging(&items[i]))
            items[i].stage = (rounds - 1) * PHASES + items[i].step->stage % PHASES;
        sorted &= !i || compare(&items[i - 1], &items[i]) < 0;
    }
    if (!sorted)
        qsort(items, (size_t)count, sizeof *items, compare);
    return count;
}

static bool run_parts(PyObject *tasks, int parts)
{
    Py_ssize_t total = count_steps(tasks, parts);
    struct item few[16], *items = total <= 16 ? few : malloc((size_t)total * sizeof *items);
    if (!items)
        return PyErr_NoMemory();
    bool ok = run_items(items, items + arrange(tasks, parts, items, true), tasks);
    if (items != few)
        free(items);
    return ok;
}

bool run_steps(PyObject *tasks)
{
    Task *task;
    EACH_TASK(task, tasks)
        if (task->comm && task->comm->exchanges_checks) /* Python then chooses what runs when */
            return run_parts(tasks, PACKING) && succeeded(HOOK(run_checked, tasks)) && run_parts(tasks, UNPACKING);
    return run_parts(tasks, EVERYTHING);
}

/* run_batches(tasks): issues the plans of each task's `batch`. */
static PyObject *run_batches(PyObject *module, PyObject *tasks)
{
    (void)module;
    return run_parts(tasks, PLANS) ? Py_NewRef(Py_None) : NULL;
}

/* steps_in_order(tasks), for a trace: a list of (stage, call, step), without staging or signatures. NCCL's
 * calls of one stage are one NCCL group. */
static PyObject *steps_in_order(PyObject *module, PyObject *tasks)
{
    (void)module;
    struct item *items = malloc((size_t)(count_steps(tasks, EVERYTHING) + 1) * sizeof *items);
    if (!items)
        return PyErr_NoMemory();
    Py_ssize_t count = arrange(tasks, EVERYTHING, items, false);
    PyObject *list = PyList_New(0);
    for (struct item *item = items; list && item < items + count; item++) {
        PyObject *step = PyList_GetItem(item->steps->flat, item->index);
        PyObject *row = Py_BuildValue("nOO", item->stage, item->call, step);
        if (!row || (!is_staging(item) && PyList_Append(list, row)))
            Py_CLEAR(list);
        Py_XDECREF(row);
    }
    free(items);
    return list;
}

PyMethodDef run_functions[] = {
    {"run_batches", run_batches, METH_O, NULL},
    {"steps_in_order", steps_in_order, METH_O, NULL},
    {0},
};
