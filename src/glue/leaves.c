/* The leaves of a tree are launched together, so none may write where another reads or writes. */
#include "core.h"

struct range {
    const char *start, *stop;
    bool written;
};

static int by_start(const void *first, const void *second)
{
    const struct range *a = first, *b = second;
    return (a->start > b->start) - (a->start < b->start);
}

/* any_overlap(calls), of a list: false if they are sure to be safe. Else Python looks closer. */
static PyObject *any_overlap(PyObject *module, PyObject *calls)
{
    (void)module;
    Py_ssize_t length = PyList_Size(calls);
    struct range *ranges = length < 0 ? NULL : PyMem_Malloc((size_t)(2 * length) * sizeof *ranges);
    if (!ranges)
        return length < 0 ? NULL : PyErr_NoMemory();
    size_t count = 0;
    bool found = false;
    for (Py_ssize_t i = 0; i < length; i++) {
        const Call *call = (Call *)PyList_GetItem(calls, i);
        found |= (call->in.doubts | call->out.doubts) & STRIDED;
        if (call->out.start < call->out.stop)
            ranges[count++] = (struct range){call->out.start, call->out.stop, true};
        if (call->in.start < call->in.stop && call->in.start != call->out.start)
            ranges[count++] = (struct range){call->in.start, call->in.stop, false};
    }
    qsort(ranges, count, sizeof *ranges, by_start);
    const char *used_until = NULL, *written_until = NULL;
    for (const struct range *range = ranges; range < ranges + count && !found; range++) {
        found = range->start < (range->written ? used_until : written_until);
        used_until = range->stop > used_until ? range->stop : used_until;
        written_until = range->written ? range->stop : written_until;
    }
    PyMem_Free(ranges);
    return PyBool_FromLong(found);
}

PyMethodDef leaf_functions[] = {
    {"any_overlap", any_overlap, METH_O, NULL},
    {0},
};
