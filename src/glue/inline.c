/* Repeating a blocking call on the caller's thread, with the communicator's bookkeeping.
 *
 * A small all-reduce between two cores takes a quarter of a microsecond, and this bookkeeping
 * would take three times that in Python. The fields that it uses are those of _ledger.py.
 * Both functions here are closures: `self` is the tuple of arguments that they were made with. */
#include "glue.h"

#include <stddef.h>
#include <structmember.h>

enum { SESSION, ACQUIRE, RELEASE, LOG, HOME, ENTRY, SHORTCUT, FAILED, INLINE_FIELDS };
enum { RECIPE, THREAD, UNFINISHED, X, OUT, RESULT, GENERAL, PREPARED_FIELDS };
#define FIELD(name) PyTuple_GetItem(self, name)

static PyObject *s_plain, *s_now;

bool intern_inline_names(void)
{
    return (s_plain = PyUnicode_InternFromString("plain")) &&
           (s_now = PyUnicode_InternFromString("now"));
}

/* The base class of a ledger and of a timeline. To Python these are ordinary slots. */
typedef struct {
    PyObject_HEAD
    PyObject *issued, *finished, *ready;
} Counters;

static PyMemberDef members[] = {
    {"issued", T_OBJECT_EX, offsetof(Counters, issued), 0, NULL},
    {"good", T_OBJECT_EX, offsetof(Counters, finished), 0, NULL},    /* a ledger's word for it */
    {"retired", T_OBJECT_EX, offsetof(Counters, finished), 0, NULL}, /* a timeline's */
    {"ready", T_OBJECT_EX, offsetof(Counters, ready), 0, NULL},
    {0},
};

static void counters_dealloc(PyObject *object)
{
    Counters *self = (Counters *)object;
    PyTypeObject *type = Py_TYPE(object);
    Py_XDECREF(self->issued);
    Py_XDECREF(self->finished);
    Py_XDECREF(self->ready);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(object);
    Py_DECREF(type);
}

static PyType_Slot slots[] = {{Py_tp_members, members}, {Py_tp_dealloc, counters_dealloc}, {0}};
PyType_Spec counters_spec = {"pynccl._glue.Counters", sizeof(Counters), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};

static bool caught_up(const Counters *self)
{
    return self->issued == self->finished ||
           PyLong_AsLongLong(self->issued) == PyLong_AsLongLong(self->finished);
}

static void assign(PyObject **field, PyObject *value)
{
    PyObject *before = *field;
    *field = Py_NewRef(value);
    Py_DECREF(before);
}

/* Tells the session of an engine's result code, or else of the pending exception. It raises. */
static void report(PyObject *self, long code)
{
    PyObject *type = NULL, *what = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &what, &traceback);
    PyErr_NormalizeException(&type, &what, &traceback);
    if (traceback)
        PyException_SetTraceback(what, traceback);
    if (!what)
        what = PyLong_FromLong(code);
    Py_XDECREF(what ? PyObject_CallFunctionObjArgs(FIELD(FAILED), what, NULL) : NULL);
    Py_XDECREF(type);
    Py_XDECREF(what);
    Py_XDECREF(traceback);
}

/* With the lock held. Returns whether the call was made; an exception may be pending. */
static bool run(PyObject *self, PyObject *x, PyObject *out)
{
    Counters *session = (Counters *)FIELD(SESSION);
    if (session->ready != Py_True || !caught_up(session) || !caught_up((Counters *)FIELD(HOME)))
        return false; /* the communicator has stopped, or something is ahead of this call */

    long long number = PyLong_AsLongLong(session->issued) + 1;
    PyObject *sequence = PyLong_FromLongLong(number), *log = FIELD(LOG);
    if (!sequence)
        return false;
    PyList_SetItem(log, number & (PyList_Size(log) - 1), Py_NewRef(FIELD(ENTRY)));
    assign(&session->issued, sequence);
    long code = call_shortcut(FIELD(SHORTCUT), x, out, sequence);
    if (!code)
        assign(&session->finished, sequence);
    else if (code == DECLINED && !PyErr_Occurred())
        assign(&session->issued, session->finished);
    else
        report(self, code);
    Py_DECREF(sequence);
    return !code;
}

/* (x, out) -> True if the call was made, or False to leave it to the general path. */
static PyObject *repeat(PyObject *self, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "expected x and out");
    if (((Counters *)FIELD(SESSION))->ready != Py_True) /* a fork may have left the lock held */
        Py_RETURN_FALSE;
    PyObject *locked = PyObject_CallNoArgs(FIELD(ACQUIRE));
    if (!locked)
        return NULL;
    Py_DECREF(locked);
    bool made = run(self, args[0], args[1]);

    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    Py_XDECREF(PyObject_CallNoArgs(FIELD(RELEASE)));
    PyErr_Restore(type, value, traceback);
    return type ? NULL : PyBool_FromLong(made);
}

/* () -> the prepared call's result. */
static PyObject *prepared(PyObject *self, PyObject *unused)
{
    (void)unused;
    PyObject *plain = PyObject_GetAttr(FIELD(THREAD), s_plain);
    Py_XDECREF(plain); /* only compared, like `made` below */
    if (plain == Py_True && !PyList_Size(FIELD(UNFINISHED))) {
        PyObject *now = PyObject_GetAttr(FIELD(RECIPE), s_now), *made = now;
        if (now && now != Py_None) {
            made = repeat(PyCFunction_GetSelf(now), (PyObject *[]){FIELD(X), FIELD(OUT)}, 2);
            Py_DECREF(now);
        }
        Py_XDECREF(made);
        if (made == Py_True)
            return Py_NewRef(FIELD(RESULT));
    }
    return PyErr_Occurred() ? NULL : PyObject_CallNoArgs(FIELD(GENERAL));
}

static PyObject *close_over(PyMethodDef *function, PyObject *args, Py_ssize_t fields)
{
    if (PyTuple_Size(args) != fields)
        return PyErr_Format(PyExc_TypeError, "expected %zd arguments", fields);
    return PyCFunction_NewEx(function, args, NULL);
}

PyObject *make_inline(PyObject *module, PyObject *args)
{
    static PyMethodDef function = {"repeat", (PyCFunction)(void (*)(void))repeat, METH_FASTCALL, NULL};
    (void)module;
    return close_over(&function, args, INLINE_FIELDS);
}

PyObject *make_prepared(PyObject *module, PyObject *args)
{
    static PyMethodDef function = {"prepared", prepared, METH_NOARGS,
                                   "Repeat the prepared call, and return its result."};
    (void)module;
    return close_over(&function, args, PREPARED_FIELDS);
}
