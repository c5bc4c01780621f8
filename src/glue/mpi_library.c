/* MPI's functions and handles, which Python finds at run time, and the fold as an MPI op. */
#include "mpi.h"

struct mpi mpi;

/* ---- Requests ---- */

bool started(struct operation *operation, int code)
{
    operation->error = code;
    operation->pending += !code;
    return !code;
}

bool requests_are_done(struct operation *operation)
{
    uint64_t status[16]; /* larger than any MPI's MPI_Status */
    while (operation->pending && !operation->error) {
        int is_done = 0;
        operation->error = mpi.Test(&operation->requests[operation->pending - 1], &is_done, status);
        if (!is_done)
            return false;
        operation->pending--;
    }
    return !operation->error;
}

/* ---- The reductions that MPI lacks, or means otherwise ---- */

void fold_two(int type, int op, void *out, const void *first, const void *second, size_t count)
{
    struct fold_job job = {.out = out, .rows = first, .count = count, .scale = 1, .n = 2, .type = type, .op = op,
                           .stride = (uintptr_t)second - (uintptr_t)first};
    mpi.fold(&job, NULL);
}

/* Of 0.0 and -0.0 the fold keeps the first, but two ranks that MPI gives them to in opposite orders
 * must get the same bits. So this folds both ways, and chooses between the answers as integers. */
static void compare_floats(int type, int op, char *inout, const char *in, size_t count)
{
    int bits = type == FOLD_F32 ? FOLD_U32 : FOLD_U64;
    int choice = op == FOLD_MAX || op == FOLD_MAXIMUM ? FOLD_MIN : FOLD_MAX;
    uint64_t other_way[1024];
    for (size_t done = 0, length; done < count; done += length) {
        length = least(count - done, sizeof other_way / mpi.widths[type]);
        size_t at = done * mpi.widths[type];
        fold_two(type, op, other_way, in + at, inout + at, length);
        fold_two(type, op, inout + at, inout + at, in + at, length);
        fold_two(bits, choice, inout + at, inout + at, other_way, length);
    }
}

/* `handle` is MPI's datatype, or the lower half of it. */
static void fold_for_mpi(int op, void *in, void *inout, int count, int handle)
{
    int type = 0;
    while (!mpi.ops[type][op] || (int)mpi.types[type] != handle)
        type++;
    if ((type == FOLD_F32 || type == FOLD_F64) && op != FOLD_SUM && op != FOLD_PROD)
        compare_floats(type, op, inout, in, (size_t)count);
    else
        fold_two(type, op, inout, inout, in, (size_t)count);
}

/* MPI tells its user functions the datatype but not the op, so each op has its own. */
#define EACH_OP(X) X(FOLD_SUM) X(FOLD_PROD) X(FOLD_MAX) X(FOLD_MIN) X(FOLD_MAXIMUM) X(FOLD_MINIMUM)
#define DEFINE(op) \
    static void as_##op(void *in, void *inout, int *count, int *type) { fold_for_mpi(op, in, inout, *count, *type); }
EACH_OP(DEFINE)
#define AS_ENTRY(op) [op] = as_##op,
static void (*const USER_FUNCTIONS[FOLD_OPS])(void *, void *, int *, int *) = {EACH_OP(AS_ENTRY)};

/* ---- What Python sees ---- */

static bool look_up(PyObject *address_of, const char *name, void *field)
{
    PyObject *found = PyObject_CallFunction(address_of, "s", name);
    void *address = found ? PyLong_AsVoidPtr(found) : NULL;
    memcpy(field, &address, sizeof address);
    return succeeded(found) && !PyErr_Occurred();
}

/* use_mpi(address_of, fold, in_place, threaded, collective_piece, transfer_piece) */
static PyObject *use_mpi(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *address_of;
    int threaded;
    if (!PyArg_ParseTuple(args, "Onnpnn", &address_of, &mpi.fold, &mpi.in_place, &threaded,
                          &mpi.collective_piece, &mpi.transfer_piece))
        return NULL;
    mpi.threaded = threaded;
#define FIND(name) look_up(address_of, "MPI_" #name, &mpi.name)
#define FIND_BOTH(name, other) \
    look_up(address_of, "MPI_" #name, &mpi.name[BLOCKING]) && look_up(address_of, "MPI_" #other, &mpi.name[NONBLOCKING])
    bool ok = FIND(Isend) && FIND(Issend) && FIND(Irecv) && FIND(Test) && FIND(Finalized) && FIND(Op_create) &&
              FIND_BOTH(Allreduce, Iallreduce) && FIND_BOTH(Reduce, Ireduce) && FIND_BOTH(Bcast, Ibcast) &&
              FIND_BOTH(Allgather, Iallgather) && FIND_BOTH(Alltoall, Ialltoall) &&
              FIND_BOTH(Gather, Igather) && FIND_BOTH(Scatter, Iscatter);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* use_mpi_type(type, handle, width) */
static PyObject *use_mpi_type(PyObject *module, PyObject *args)
{
    (void)module;
    Py_ssize_t type, handle, width;
    if (!PyArg_ParseTuple(args, "nnn", &type, &handle, &width))
        return NULL;
    mpi.types[type] = handle, mpi.widths[type] = (size_t)width;
    Py_RETURN_NONE;
}

/* use_mpi_op(type, op, handle): a handle of 0 stands for the fold. Returns MPI's code. */
static PyObject *use_mpi_op(PyObject *module, PyObject *args)
{
    (void)module;
    static MPI_Handle folds[FOLD_OPS];
    Py_ssize_t type, op, handle;
    if (!PyArg_ParseTuple(args, "nnn", &type, &op, &handle))
        return NULL;
    int code = handle || folds[op] ? 0 : mpi.Op_create(USER_FUNCTIONS[op], true, &folds[op]);
    mpi.ops[type][op] = handle ? handle : folds[op];
    return PyLong_FromLong(code);
}

static void drop_comm(PyObject *capsule) { close_mpi_comm(PyCapsule_GetPointer(capsule, NULL)); }

/* open_mpi_comm(engine, handle, rank, size): sets `engine.comm`, and returns what keeps that alive. */
static PyObject *open_mpi_comm(PyObject *module, PyObject *args)
{
    (void)module;
    Engine *engine;
    struct mpi_comm *comm = calloc(1, sizeof *comm);
    if (!comm)
        return PyErr_NoMemory();
    if (!PyArg_ParseTuple(args, "O!nii", EngineType, &engine, &comm->handle, &comm->rank, &comm->size)) {
        free(comm);
        return NULL;
    }
    plan_agreement(comm);
    return PyCapsule_New(engine->comm = comm, NULL, drop_comm);
}

PyMethodDef mpi_library_functions[] = {
    {"use_mpi", use_mpi, METH_VARARGS, NULL},
    {"use_mpi_type", use_mpi_type, METH_VARARGS, NULL},
    {"use_mpi_op", use_mpi_op, METH_VARARGS, NULL},
    {"open_mpi_comm", open_mpi_comm, METH_VARARGS, NULL},
    {0},
};
