/* What Python sees of the structs in core.h: their fields, and a few methods. */
#include "core.h"

PyTypeObject *FailureType, *RuntimeType, *EngineType, *QueueType, *AllocationType, *BufferType,
    *LeaseType, *HandleType, *StepsType, *PlanType, *StagingType, *ProgramType, *CallType, *WorkType,
    *ScopeType, *RankLogType, *CommStateType;

bool succeeded(PyObject *result)
{
    Py_XDECREF(result);
    return result != NULL;
}

/* ---- What all the types do alike with the references that they begin with ---- */

static PyObject **references(PyObject *self) { return (PyObject **)(self + 1); }

PyObject *new_object(PyTypeObject *type, size_t count)
{
    PyObject *self = PyType_GenericAlloc(type, 0);
    for (size_t i = 0; self && i < count; i++)
        references(self)[i] = Py_NewRef(Py_None);
    return self;
}

static int traverse(PyObject *self, PyObject **last, visitproc visit, void *arg)
{
    Py_VISIT(Py_TYPE(self));
    for (PyObject **field = references(self); field <= last; field++)
        Py_VISIT(*field);
    return 0;
}

static void deallocate(PyObject *self, PyObject **last)
{
    PyTypeObject *type = Py_TYPE(self);
    for (PyObject **field = references(self); field <= last; field++)
        Py_CLEAR(*field);
    PyObject_GC_Del(self);
    Py_DECREF(type);
}

/* `last` is the struct's last reference, and `cleanup` a statement to run before it is freed. */
#define TYPE(Name, last, cleanup, ...)                                                           \
    static int Name##_traverse(Name *self, visitproc visit, void *arg)                           \
    {                                                                                            \
        return traverse((PyObject *)self, (PyObject **)&self->last, visit, arg);                 \
    }                                                                                            \
    static void Name##_dealloc(Name *self)                                                       \
    {                                                                                            \
        PyObject_GC_UnTrack(self);                                                               \
        cleanup;                                                                                 \
        deallocate((PyObject *)self, (PyObject **)&self->last);                                  \
    }                                                                                            \
    static PyType_Spec Name##_spec = {                                                           \
        "pynccl._glue." #Name, sizeof(Name), 0,                                                  \
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,                           \
        (PyType_Slot[]){{Py_tp_traverse, Name##_traverse}, {Py_tp_dealloc, Name##_dealloc},      \
                        __VA_ARGS__, {0}}}

/* A type whose fields the __init__ of its Python subclass fills in. */
#define BASE_TYPE(Name, last, cleanup, ...)                                                      \
    static PyObject *Name##_new(PyTypeObject *type, PyObject *args, PyObject *keywords)          \
    {                                                                                            \
        (void)args, (void)keywords;                                                              \
        return (PyObject *)NEW_OBJECT(type, Name, last);                                         \
    }                                                                                            \
    TYPE(Name, last, cleanup, {Py_tp_new, Name##_new}, __VA_ARGS__)

#define FIELDS(...) {Py_tp_members, (PyMemberDef[]){__VA_ARGS__, {0}}}
#define METHODS(...) {Py_tp_methods, (PyMethodDef[]){__VA_ARGS__, {0}}}
#define PROPERTIES(...) {Py_tp_getset, (PyGetSetDef[]){__VA_ARGS__, {0}}}
#define FIELD(kind, name) {#name, kind, offsetof(SELF, name), 0, NULL}
#define OBJECT(name) FIELD(T_OBJECT_EX, name)
#define ADDRESS(name) FIELD(T_ULONGLONG, name)
#define NUMBER(name) FIELD(T_PYSSIZET, name)
#define FLAG(name) FIELD(T_BOOL, name)

/* ---- Runtime and Engine ---- */

#define SELF Runtime
BASE_TYPE(Runtime, busy, free(self->spare_events),
          FIELDS(OBJECT(busy), ADDRESS(context), ADDRESS(fold_kernel), FLAG(forked),
                 ADDRESS(cuCtxGetCurrent), ADDRESS(cuCtxPushCurrent), ADDRESS(cuCtxPopCurrent),
                 ADDRESS(cuThreadExchangeStreamCaptureMode), ADDRESS(cuStreamIsCapturing),
                 ADDRESS(cuPointerGetAttribute), ADDRESS(cuStreamWaitEvent), ADDRESS(cuEventCreate),
                 ADDRESS(cuEventRecord), ADDRESS(cuEventQuery), ADDRESS(cuMemcpyAsync),
                 ADDRESS(cuMemsetD8Async), ADDRESS(cuMemsetD16Async), ADDRESS(cuMemsetD32Async),
                 ADDRESS(cuLaunchKernel), ADDRESS(pyncclHostFold), ADDRESS(strided_kernel),
                 ADDRESS(pyncclHostStridedCopy), ADDRESS(elementwise_kernel), ADDRESS(pyncclHostElementwise),
                 ADDRESS(pyncclHostEventWait)),
          METHODS({"gpu_of", gpu_of, METH_O, NULL}, {"wait_event", FAST(wait_event), NULL}));
#undef SELF

static PyObject *address_of_comm(PyObject *self, PyObject *unused)
{
    (void)unused;
    return PyLong_FromVoidPtr(&((Engine *)self)->comm);
}

#define SELF Engine
BASE_TYPE(Engine, brackets, , METHODS({"address_of_comm", address_of_comm, METH_NOARGS, NULL}),
          FIELDS(OBJECT(connected), OBJECT(brackets), ADDRESS(comm), FLAG(troubled), FLAG(blocking), FLAG(stepwise),
                 FLAG(main_only),
                 ADDRESS(ncclAllReduce), ADDRESS(ncclReduce), ADDRESS(ncclReduceScatter),
                 ADDRESS(ncclBroadcast), ADDRESS(ncclAllGather), ADDRESS(ncclGather),
                 ADDRESS(ncclScatter), ADDRESS(ncclAlltoAll), ADDRESS(ncclSend), ADDRESS(ncclRecv),
                 ADDRESS(ncclGroupStart), ADDRESS(ncclGroupEnd), ADDRESS(ncclRedOpCreatePreMulSum),
                 ADDRESS(ncclRedOpDestroy), ADDRESS(ncclCommGetAsyncError),
                 ADDRESS(pyncclHostLabel), ADDRESS(pyncclHostDependOn)));
#undef SELF

/* ---- Queue ---- */

static PyObject *queue_poll(PyObject *self, PyObject *unused)
{
    (void)unused;
    return poll_queue((Queue *)self) ? PyBool_FromLong(!((Queue *)self)->oldest) : NULL;
}

static PyObject *queue_capturing(PyObject *self, PyObject *unused)
{
    (void)unused;
    int answer = is_capturing((Queue *)self);
    return answer < 0 ? NULL : PyBool_FromLong(answer);
}

static PyObject *queue_tasks(PyObject *self, void *unused)
{
    (void)unused;
    PyObject *list = PyList_New(0);
    for (Task *task = ((Queue *)self)->oldest; list && task; task = task->next)
        if (PyList_Append(list, (PyObject *)task))
            Py_CLEAR(list);
    return list;
}

#define SELF Queue
BASE_TYPE(Queue, failure, ,
          FIELDS(OBJECT(runtime), OBJECT(failure), ADDRESS(stream), FLAG(exposed), FLAG(asked), FLAG(implicit),
                 NUMBER(load), FIELD(T_OBJECT, oldest)),
          PROPERTIES({"tasks", queue_tasks, NULL, NULL, NULL}),
          METHODS({"poll", queue_poll, METH_NOARGS, NULL},
                  {"capturing", queue_capturing, METH_NOARGS, NULL}));
#undef SELF

/* ---- Allocation and Lease ---- */

static PyObject *allocation_tasks(PyObject *self, void *offset)
{
    return tasks_as_tuple((struct tasks *)((char *)self + (size_t)offset));
}

/* If a task that wrote to it has failed, all of it is garbage from now on. */
static PyObject *allocation_note_failed_writes(PyObject *object, PyObject *unused)
{
    (void)unused;
    Allocation *self = (Allocation *)object;
    for (int i = 0; i < self->writers.count; i++) {
        Task *writer = self->writers.at[i];
        if (!writer->failure)
            continue;
        PyObject *damage = Py_BuildValue("((KKO))", (unsigned long long)self->address,
                                         (unsigned long long)self->address + self->nbytes,
                                         writer->failure);
        if (!damage)
            return NULL;
        if (i < self->writers.count && self->writers.at[i] == writer) { /* the collector may run */
            assign(&self->damage, damage);
            drop_task(&self->writers, i--);
        }
        Py_DECREF(damage);
    }
    Py_RETURN_NONE;
}

/* free_for(queue): whether the only work left on it is on that queue, which may be None. */
static PyObject *allocation_free_for(PyObject *object, PyObject *queue)
{
    Allocation *self = (Allocation *)object;
    for (int i = 0; i < self->uses.count; i++) {
        Task *task = self->uses.at[i];
        int over = (task->state == QUEUED && task->queue == (Queue *)queue) ? 1 : poll_task(task);
        if (over <= 0)
            return over ? NULL : Py_NewRef(Py_False);
    }
    Py_RETURN_TRUE;
}

typedef struct {
    PyObject_HEAD
    Allocation *allocation;
    PyObject *free_list;
    bool cached;
} Lease;

/* lease(runtime, nbytes, shape, dtype, free_list): a Buffer for a new user of the memory, which starts
 * with no contents. The pending uses stay, so that the new user's work is ordered after them. */
static PyObject *allocation_lease(PyObject *object, PyObject *const *args, Py_ssize_t n)
{
    Allocation *self = (Allocation *)object;
    Buffer *buffer = expect(n, 5) ? NEW_OBJECT(BufferType, Buffer, producer) : NULL;
    Lease *lease = buffer ? NEW_OBJECT(LeaseType, Lease, free_list) : NULL;
    if (!lease)
        return Py_XDECREF((PyObject *)buffer), NULL;
    PyObject_GC_UnTrack(lease); /* or the collector would take apart an allocation that lives on */
    assign(&lease->allocation, self), assign(&lease->free_list, args[4]);
    lease->cached = ((Runtime *)args[0])->context != NULL;
    assign(&buffer->runtime, args[0]), assign(&buffer->shape, args[2]), assign(&buffer->dtype, args[3]);
    assign(&buffer->allocation, self), assign(&buffer->owner, lease);
    Py_DECREF(lease);
    buffer->address = self->address;
    buffer->nbytes = self->nbytes = PyLong_AsSsize_t(args[1]);
    assign(&self->damage, Py_None);
    clear_tasks(&self->writers);
    return (PyObject *)buffer;
}

static PyObject *APPEND;

/* When the last view is dropped, the allocation goes back on its free list in the pool, if it is to be
 * cached or is still in use. This runs no bytecode, so Ctrl-C cannot break into it. */
static void give_back(Lease *self)
{
    bool wanted = self->cached;
    if (self->cached)
        note_cached(self->allocation->nbytes);
    EACH(task, self->allocation->uses)
        wanted |= task->state != DONE;
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (wanted && !succeeded(PyObject_CallMethodObjArgs(self->free_list, APPEND, self->allocation, NULL))) /* a deque */
        Py_INCREF((PyObject *)self->allocation); /* better lost than freed while in use */
    PyErr_Restore(type, value, traceback);
}

#define SELF Lease
TYPE(Lease, free_list, give_back(self), FIELDS(OBJECT(allocation)));
#undef SELF

#define SELF Allocation
BASE_TYPE(Allocation, followed, clear_tasks(&self->uses); clear_tasks(&self->writers),
          FIELDS(OBJECT(damage), OBJECT(followed), ADDRESS(address), NUMBER(nbytes), FLAG(lent)),
          PROPERTIES({"uses", allocation_tasks, NULL, NULL, (void *)offsetof(SELF, uses)},
                     {"writers", allocation_tasks, NULL, NULL, (void *)offsetof(SELF, writers)}),
          METHODS({"note_failed_writes", allocation_note_failed_writes, METH_NOARGS, NULL},
                  {"free_for", allocation_free_for, METH_O, NULL},
                  {"lease", FAST(allocation_lease), NULL}));
#undef SELF

/* ---- Buffer and Handle ---- */

/* Buffer(runtime, address, nbytes, shape, dtype, owner, allocation, readonly) */
static PyObject *new_buffer(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    Buffer *self = expect(PyTuple_Size(args), 8) ? NEW_OBJECT(type, Buffer, producer) : NULL;
    if (!self)
        return NULL;
    assign(&self->runtime, item_of(args, 0));
    assign(&self->shape, item_of(args, 3));
    assign(&self->dtype, item_of(args, 4));
    assign(&self->owner, item_of(args, 5));
    assign(&self->allocation, item_of(args, 6));
    self->readonly = item_of(args, 7) == Py_True;
    self->address = PyLong_AsVoidPtr(item_of(args, 1));
    self->nbytes = PyLong_AsSsize_t(item_of(args, 2));
    if (PyErr_Occurred())
        Py_CLEAR(self);
    return (PyObject *)self;
}

#define SELF Buffer
TYPE(Buffer, producer, , {Py_tp_new, new_buffer},
     FIELDS(OBJECT(runtime), OBJECT(shape), OBJECT(dtype), OBJECT(owner), OBJECT(allocation),
            OBJECT(strides), OBJECT(producer), ADDRESS(address), NUMBER(nbytes),
            FLAG(readonly), FLAG(blocks), FLAG(producer_waits)));
#undef SELF

TYPE(Handle, buffer, , FIELDS({"_buffer", T_OBJECT_EX, offsetof(Handle, buffer), READONLY, NULL}));

/* ---- The rest have only fields ---- */

#define SELF Steps
BASE_TYPE(Steps, flat, ,
          FIELDS(OBJECT(packed), OBJECT(flat), NUMBER(round_count), NUMBER(cost),
                 NUMBER(scratch_bytes), NUMBER(transfer_count), FLAG(fusable), FLAG(among_neighbours)));
#undef SELF

#define SELF Plan
BASE_TYPE(Plan, label, ,
          FIELDS(OBJECT(steps), OBJECT(label), NUMBER(repeats), NUMBER(serial), FLAG(reads),
                 FLAG(writes), FLAG(transfer), FLAG(to_self), FLAG(blocks), FLAG(hidden), FLAG(leaf),
                 NUMBER(leaves)));
#undef SELF

#define SELF Staging
BASE_TYPE(Staging, cpu_steps, ,
          FIELDS(OBJECT(steps), OBJECT(cpu_steps), NUMBER(x_at), NUMBER(out_at), NUMBER(nbytes),
                 FLAG(downloads)));
#undef SELF

#define SELF Program
TYPE(Program, results, ,
     FIELDS(OBJECT(hash), OBJECT(objects), OBJECT(collective), OBJECT(parts), OBJECT(returns), OBJECT(results)));
#undef SELF

#define SELF Call
TYPE(Call, target, , {Py_tp_new, new_call},
     FIELDS(OBJECT(plan), OBJECT(staging), OBJECT(comm), OBJECT(queue), OBJECT(site), OBJECT(source),
            OBJECT(target), FLAG(captured)));
#undef SELF

#define SELF Work
BASE_TYPE(Work, inside, ,
          METHODS({"__enter__", enter_group, METH_NOARGS, NULL}, {"__exit__", FAST(exit_group), NULL}),
          FIELDS(OBJECT(calls), OBJECT(reads), OBJECT(writes), OBJECT(tasks), OBJECT(deliveries),
                 OBJECT(claims), OBJECT(comms), OBJECT(lock), OBJECT(outer), NUMBER(first), FIELD(T_INT, state), FLAG(waits)));
#undef SELF

#define SELF Scope
TYPE(Scope, group, , FIELDS(OBJECT(queues), OBJECT(deterministic), OBJECT(group)));
#undef SELF

#define SELF Failure
BASE_TYPE(Failure, error, , FIELDS(OBJECT(error), FIELD(T_DOUBLE, acknowledged)));
#undef SELF

#define SELF RankLog
BASE_TYPE(RankLog, memory, ,
          FIELDS(OBJECT(memory), ADDRESS(progress), ADDRESS(lanes), ADDRESS(entries), ADDRESS(texts),
                 ADDRESS(slots), ADDRESS(alarm), ADDRESS(local_ranks), NUMBER(local_rank), NUMBER(local_size),
                 NUMBER(pair_length), NUMBER(disputed_lane), NUMBER(disputed_number), FLAG(compares),
                 FLAG(like_nccl)));
#undef SELF

#define SELF CommState
BASE_TYPE(CommState, last, ,
          FIELDS(OBJECT(engine), OBJECT(queue), OBJECT(programs), OBJECT(pinned), OBJECT(log), OBJECT(sites), OBJECT(rank_log),
                 FLAG(exchanges_checks), OBJECT(failure), OBJECT(tracer), OBJECT(scratch),
                 OBJECT(holder), OBJECT(last), NUMBER(issued), NUMBER(good), NUMBER(hidden),
                 OBJECT(signatures), NUMBER(signatures_used), NUMBER(signers), NUMBER(inside), FLAG(open)));
#undef SELF

bool add_objects(PyObject *module)
{
    enum { SIGNATURE_BYTES = sizeof(struct signature) };
#define ADD(Name) add_type(module, &Name##_spec, &Name##Type)
#define CONSTANT(name) !PyModule_AddIntConstant(module, #name, name)
#define AND_CONSTANT(name) && CONSTANT(name)
    return ADD(Failure) && ADD(Runtime) && ADD(Engine) && ADD(Queue) && ADD(Allocation) && ADD(Lease) &&
           ADD(Buffer) && ADD(Handle) && ADD(Steps) && ADD(Plan) && ADD(Staging) && ADD(Program) &&
           ADD(Call) && ADD(Work) && ADD(Scope) && ADD(RankLog) && ADD(CommState) && CONSTANT(ENTRIES) && CONSTANT(TEXTS) &&
           CONSTANT(SIGNATURE_BYTES) && CONSTANT(LAUNCH_COST) && CONSTANT(BUDGET) &&
           CONSTANT(LAUNCHED) && CONSTANT(DROPPED) OBSTACLES(AND_CONSTANT) &&
           (deferred = PyList_New(0)) && !PyModule_AddObjectRef(module, "deferred", deferred) &&
           (APPEND = PyUnicode_InternFromString("append")) && prepare_sites() && prepare_scopes();
}
