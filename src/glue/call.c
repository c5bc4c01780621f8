/* Binding buffers to a plan. Python has compared their layouts with it, when it made the program. */
#include "core.h"

PyObject *unwrapped(PyObject *operand)
{
    bool is_array = !is_buffer(operand) && PyObject_TypeCheck(operand, HandleType);
    return is_array ? (PyObject *)((Handle *)operand)->buffer : operand;
}

static void widen(struct side *side, Py_ssize_t length, Py_ssize_t stride)
{
    *(stride < 0 ? &side->start : &side->stop) += (length - 1) * stride;
}

/* Where a Buffer, a NumPy array or None lies. */
struct side side_of(PyObject *operand)
{
    if (operand == Py_None)
        return (struct side){0};
    if (Py_TYPE(operand) != BufferType) {
        const NumpyArray *array = (NumpyArray *)operand;
        struct side side = {array->data, array->data, array->data + array->dtype->itemsize, NULL,
                            mix((uintptr_t)array->data + (array->flags & NUMPY_WRITABLE), (uintptr_t)array->dtype)};
        bool empty = !array->dtype->itemsize;
        for (int axis = 0; axis < array->ndim; axis++) {
            empty |= !array->shape[axis];
            if (!empty)
                widen(&side, array->shape[axis], array->strides[axis]);
            side.layout = mix(side.layout + (uint64_t)array->shape[axis], (uint64_t)array->strides[axis]);
        }
        if (empty)
            side.start = side.stop = side.address;
        return side;
    }
    const Buffer *buffer = (Buffer *)operand;
    struct side side = {buffer->address, buffer->address, buffer->address + buffer->nbytes,
                        is_set(buffer->allocation) ? buffer->allocation : NULL, 0};
    if (is_set(buffer->strides)) {
        side.stop = side.start + ((NumpyDtype *)buffer->dtype)->itemsize;
        for (Py_ssize_t axis = 0; axis < LENGTH(buffer->strides); axis++)
            widen(&side, PyLong_AsSsize_t(item_of(buffer->shape, axis)),
                  PyLong_AsSsize_t(item_of(buffer->strides, axis)));
    }
    return side;
}

bool is_buffer(PyObject *object)
{
    return object == Py_None || Py_TYPE(object) == NumpyType || Py_TYPE(object) == BufferType;
}

static bool makes_caller_wait(PyObject *object)
{
    return Py_TYPE(object) == BufferType ? ((Buffer *)object)->blocks : object != Py_None;
}

Call *bind_buffers(Plan *plan, PyObject *x, PyObject *out)
{
    if (!is_buffer(x) || !is_buffer(out))
        return (Call *)PyErr_Format(PyExc_TypeError, "expected a Buffer, a NumPy array or None");
    Call *self = NEW_OBJECT(CallType, Call, target);
    if (!self)
        return NULL;
    assign(&self->plan, plan);
    self->blocks = plan->blocks || makes_caller_wait(x) || makes_caller_wait(out);
    if (plan->reads) {
        assign(&self->source, x);
        self->in = side_of(x);
    }
    if (plan->writes) {
        assign(&self->target, out);
        self->out = side_of(out);
    }
    return self;
}

/* Call(plan, x, out) */
PyObject *new_call(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)type, (void)keywords;
    if (!expect(LENGTH(args), 3))
        return NULL;
    return (PyObject *)bind_buffers((Plan *)item_of(args, 0), item_of(args, 1), item_of(args, 2));
}

static PyObject *unwrap(PyObject *module, PyObject *operand)
{
    (void)module;
    return Py_NewRef(unwrapped(operand));
}

/* wrap(type, buffer): the reverse. */
static PyObject *wrap(FAST_ARGUMENTS)
{
    Handle *handle = expect(n, 2) ? NEW_OBJECT((PyTypeObject *)args[0], Handle, buffer) : NULL;
    if (handle)
        assign(&handle->buffer, args[1]);
    return (PyObject *)handle;
}

/* bounds(operand): the range of addresses that it lies within. */
static PyObject *bounds(PyObject *module, PyObject *operand)
{
    (void)module;
    if (Py_TYPE(operand) != BufferType && !PyObject_TypeCheck(operand, NumpyType))
        return PyErr_Format(PyExc_TypeError, "expected a Buffer or a NumPy array");
    struct side side = side_of(operand);
    return Py_BuildValue("KK", (unsigned long long)side.start, (unsigned long long)side.stop);
}

PyMethodDef call_functions[] = {
    {"unwrap", unwrap, METH_O, NULL},
    {"wrap", FAST(wrap), NULL},
    {"bounds", bounds, METH_O, NULL},
    {0},
};
