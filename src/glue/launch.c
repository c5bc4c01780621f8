/* Launch: one NCCL call that Python has checked and made before, ready to be made again.
 *
 * It holds the function and all arguments but the buffers and the stream, and checks only what
 * can differ from one time to the next. If that is not in order it does nothing and returns
 * DECLINED, and Python takes its general path, which can convert the buffer or explain. */
#include "glue.h"

#define CUDA_FAILED 1000 /* added to a CUresult */

/* What all calls of a communicator share. Python fills it in (_engine/library.py). */
struct port {
    void *comm;    /* NULL once it is destroyed */
    void *context; /* NULL on the CPU */
    int (*get_async_error)(void *comm, int *error);
    void (*label)(void *comm, const void *label, uint64_t sequence); /* NULL in real NCCL */
    int (*record)(void *event, void *stream);
    int (*get_context)(void **context);
    int (*push_context)(void *context);
    int (*pop_context)(void **context);
};

/* What the buffers of a call must be like. */
struct layout {
    size_t in_bytes, out_bytes, alignment;
    Py_ssize_t in_place; /* the one value of out - in at which they may overlap */
};

typedef struct {
    PyObject_HEAD
    PyObject *keep; /* owns `port` and `label` */
    const struct port *port;
    const void *label;
    void *function;
    size_t count;
    struct layout layout;
    int buffers, type, extras, extra[2]; /* the operation and the root or peer, where there are any */
} Launch;

static bool fits(const struct layout *self, const char *in, const char *out)
{
    uintptr_t from = (uintptr_t)in, to = (uintptr_t)out;
    if ((from | to) & (self->alignment - 1))
        return false;
    return !in || !out || (Py_ssize_t)(to - from) == self->in_place ||
           to >= from + self->in_bytes || from >= to + self->out_bytes;
}

/* NCCL's ten calls have four shapes between them. */
static int call(const Launch *self, void *in, void *out, void *stream, uint64_t sequence)
{
    typedef int transfer(void *, size_t, int, int, void *, void *);
    typedef int plain(void *, void *, size_t, int, void *, void *);
    typedef int with_one(void *, void *, size_t, int, int, void *, void *);
    typedef int with_two(void *, void *, size_t, int, int, int, void *, void *);
    void *f = self->function, *comm = self->port->comm;
    const int *extra = self->extra;

    if (self->port->label)
        self->port->label(comm, self->label, sequence);
    if (self->buffers == 1)
        return ((transfer *)f)(in ? in : out, self->count, self->type, extra[0], comm, stream);
    if (self->extras == 0)
        return ((plain *)f)(in, out, self->count, self->type, comm, stream);
    if (self->extras == 1)
        return ((with_one *)f)(in, out, self->count, self->type, extra[0], comm, stream);
    return ((with_two *)f)(in, out, self->count, self->type, extra[0], extra[1], comm, stream);
}

static bool borrow(PyObject *object, Py_buffer *view, int flags, size_t bytes)
{
    if (object == Py_None)
        return true;
    if (PyObject_GetBuffer(object, view, PyBUF_C_CONTIGUOUS | flags))
        PyErr_Clear();
    else if ((size_t)view->len == bytes)
        return true;
    return false;
}

static bool borrow_both(const struct layout *layout, PyObject *const *args, Py_buffer *in,
                        Py_buffer *out)
{
    return borrow(args[0], in, 0, layout->in_bytes) &&
           borrow(args[1], out, PyBUF_WRITABLE, layout->out_bytes) &&
           fits(layout, in->buf, out->buf);
}

/* addresses(x, out, in_bytes, out_bytes, alignment, in_place): the same checks, for Python. */
static PyObject *addresses(PyObject *unused, PyObject *const *args, Py_ssize_t count)
{
    (void)unused;
    if (count != 6)
        return PyErr_Format(PyExc_TypeError, "addresses() takes 6 arguments");
    struct layout layout = {PyLong_AsSize_t(args[2]), PyLong_AsSize_t(args[3]),
                            PyLong_AsSize_t(args[4]), PyLong_AsSsize_t(args[5])};
    if (PyErr_Occurred())
        return NULL;
    Py_buffer in = {0}, out = {0};
    PyObject *result = borrow_both(&layout, args, &in, &out)
                           ? Py_BuildValue("NN", PyLong_FromVoidPtr(in.buf), PyLong_FromVoidPtr(out.buf))
                           : Py_NewRef(Py_None);
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return result;
}

static void launch_dealloc(PyObject *self);

/* Runs on this thread, on two host buffers of which either may be None. `shortcut` is a Launch,
 * or a Python object with a method now(x, out), which may raise. */
long call_shortcut(PyObject *shortcut, PyObject *x, PyObject *y, PyObject *sequence)
{
    if (PyType_GetSlot(Py_TYPE(shortcut), Py_tp_dealloc) != (void *)launch_dealloc) {
        PyObject *code = PyObject_CallMethod(shortcut, "now", "OO", x, y);
        long result = code ? PyLong_AsLong(code) : DECLINED;
        Py_XDECREF(code);
        return result;
    }
    const Launch *self = (Launch *)shortcut;
    uint64_t number = PyLong_AsUnsignedLongLongMask(sequence);
    Py_buffer in = {0}, out = {0};
    int result = DECLINED;
    if (self->port->comm && borrow_both(&self->layout, (PyObject *[]){x, y}, &in, &out)) {
        Py_BEGIN_ALLOW_THREADS
        result = call(self, in.buf, out.buf, NULL, number);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&in);
    PyBuffer_Release(&out);
    return result;
}

static int call_and_record(const Launch *self, void *in, void *out, void *stream, void *event,
                           uint64_t sequence)
{
    const struct port *port = self->port;
    int error = 0, result = 0;
    void *current = port->context;
    if (port->context && (error = port->get_context(&current)))
        return CUDA_FAILED + error;
    bool switched = current != port->context;
    if (switched && (error = port->push_context(port->context)))
        return CUDA_FAILED + error;
    if (port->get_async_error(port->comm, &result) || result)
        result = DECLINED;
    else if (!(result = call(self, in, out, stream, sequence)))
        error = port->record(event, stream);
    if (switched)
        port->pop_context(&current);
    return error ? CUDA_FAILED + error : result;
}

/* on_stream(in, out, stream, event, sequence): queues the call, and then the event. */
static PyObject *launch_on_stream(PyObject *object, PyObject *const *args, Py_ssize_t count)
{
    const Launch *self = (Launch *)object;
    if (count != 5)
        return PyErr_Format(PyExc_TypeError, "on_stream() takes 5 arguments");
    uintptr_t value[5];
    for (int i = 0; i < 5; i++)
        value[i] = PyLong_AsUnsignedLongLongMask(args[i]);
    if (PyErr_Occurred())
        return NULL;
    void *in = (void *)value[0], *out = (void *)value[1];
    int result = DECLINED;
    if (self->port->comm && fits(&self->layout, in, out)) {
        Py_BEGIN_ALLOW_THREADS
        result = call_and_record(self, in, out, (void *)value[2], (void *)value[3], value[4]);
        Py_END_ALLOW_THREADS
    }
    return PyLong_FromLong(result);
}

static PyObject *launch_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    Launch *self = (Launch *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    PyObject *keep;
    unsigned long long port, label, function, count, in_bytes, out_bytes, alignment;
    if (!PyArg_ParseTuple(args, "OKKKKKKKnii|ii", &keep, &port, &label, &function, &count, &in_bytes,
                          &out_bytes, &alignment, &self->layout.in_place, &self->buffers, &self->type,
                          &self->extra[0], &self->extra[1])) {
        Py_DECREF(self);
        return NULL;
    }
    self->keep = Py_NewRef(keep);
    self->port = (const struct port *)(uintptr_t)port;
    self->label = (const void *)(uintptr_t)label;
    self->function = (void *)(uintptr_t)function;
    self->count = count;
    self->layout.in_bytes = in_bytes;
    self->layout.out_bytes = out_bytes;
    self->layout.alignment = alignment;
    self->extras = (int)PyTuple_Size(args) - 11;
    return (PyObject *)self;
}

static void launch_dealloc(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    Py_XDECREF(((Launch *)self)->keep);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyMethodDef methods[] = {
    {"addresses", (PyCFunction)(void (*)(void))addresses, METH_FASTCALL | METH_STATIC, NULL},
    {"on_stream", (PyCFunction)(void (*)(void))launch_on_stream, METH_FASTCALL, NULL},
    {0},
};

static PyType_Slot slots[] = {
    {Py_tp_new, launch_new}, {Py_tp_dealloc, launch_dealloc}, {Py_tp_methods, methods}, {0},
};

PyType_Spec launch_spec = {"pynccl._glue.Launch", sizeof(Launch), 0, Py_TPFLAGS_DEFAULT, slots};
