/* Two steps that Ctrl-C must not break into.
 *
 * Python runs signal handlers between bytecodes, so a Python function can end in
 * KeyboardInterrupt before its first line. An exception in a finalizer is only printed, and ctypes
 * turns one in a converter into ArgumentError. The functions here run no bytecode, so the
 * interrupt waits until they are over. */
#include "glue.h"

enum { POOL, KIND, ADDRESS, NBYTES, OWNER, USES, FOLLOWED, REUSABLE, BLOCK_FIELDS };
enum { RETIRED = BLOCK_FIELDS, RETURNED, DROPPED, APPEND, NAMES };
static const char *const spellings[NAMES] = {
    "pool",     "kind",     "address", "nbytes",   "owner",   "uses",
    "followed", "reusable", "retired", "returned", "dropped", "append",
};
static PyObject *names[NAMES];

bool intern_block_names(void)
{
    for (int i = 0; i < NAMES; i++)
        if (!(names[i] = PyUnicode_InternFromString(spellings[i])))
            return false;
    return true;
}

/* any(ticket > line.retired for line, ticket in uses.items()), or -1 with an exception. */
static int in_use(PyObject *uses)
{
    PyObject *line, *ticket;
    int pending = 0;
    for (Py_ssize_t at = 0; !pending && PyDict_Next(uses, &at, &line, &ticket);) {
        PyObject *retired = PyObject_GetAttr(line, names[RETIRED]);
        pending = retired ? PyObject_RichCompareBool(ticket, retired, Py_GT) : -1;
        Py_XDECREF(retired);
    }
    return pending;
}

/* Appends to one of the queues of _memory.py, and gives up the reference to `entry`. */
static void enqueue(PyObject *pool, int which, PyObject *entry)
{
    PyObject *queue = entry ? PyObject_GetAttr(pool, names[which]) : NULL;
    if (queue)
        Py_XDECREF(PyObject_CallMethodObjArgs(queue, names[APPEND], entry, NULL));
    Py_XDECREF(queue);
    Py_XDECREF(entry);
}

/* Block.__del__. The pool gets its own memory back, and keeps any other alive while work on it is
 * in flight. A finalizer can run at any point, so this takes no lock and calls no library. */
static PyObject *drop_block(PyObject *block, PyObject *unused)
{
    (void)unused;
    PyObject *f[BLOCK_FIELDS];
    int found = 0;
    while (found < BLOCK_FIELDS && (f[found] = PyObject_GetAttr(block, names[found])))
        found++;

    if (found < BLOCK_FIELDS) {
        PyErr_Clear(); /* its __init__ was interrupted, so nothing has used it */
    } else if (f[KIND] != Py_None) {
        PyObject *exported = PyObject_IsTrue(f[FOLLOWED]) ? Py_True : Py_False;
        enqueue(f[POOL], RETURNED,
                PyTuple_Pack(6, f[KIND], f[ADDRESS], f[NBYTES], f[USES], exported, f[REUSABLE]));
    } else if (in_use(f[USES]) > 0) {
        enqueue(f[POOL], DROPPED, PyTuple_Pack(3, f[OWNER], f[USES], f[NBYTES]));
    }

    while (found--)
        Py_DECREF(f[found]);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {{"__del__", drop_block, METH_NOARGS, NULL}, {0}};
static PyType_Slot slots[] = {{Py_tp_methods, methods}, {0}};
PyType_Spec pooled_spec = {"pynccl._glue.Pooled", sizeof(PyObject), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

/* (for_int, otherwise, value) -> (for_int if isinstance(value, int) else otherwise)(value) */
PyObject *convert_pointer(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *for_int, *otherwise, *value;
    if (!PyArg_ParseTuple(args, "OOO", &for_int, &otherwise, &value))
        return NULL;
    return PyObject_CallFunctionObjArgs(PyLong_Check(value) ? for_int : otherwise, value, NULL);
}
