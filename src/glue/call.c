/* Binding buffers to a plan. This is the one place where they are compared with it. Anything
 * unusual goes to Plan.examine in Python, which either explains what is wrong or lets it pass. */
#include "core.h"

bool has_shape(const NumpyArray *array, PyObject *shape)
{
    if (PyTuple_Size(shape) != array->ndim)
        return false;
    for (int axis = 0; axis < array->ndim; axis++)
        if (PyLong_AsSsize_t(PyTuple_GetItem(shape, axis)) != array->shape[axis])
            return false;
    return true;
}

/* The padding of a record may be other fields of a wider one, and must then not be written. It is
 * only padding if the array's memory was allocated for records of its own dtype, in these places. */
static bool owns_padding(const NumpyArray *array)
{
    const NumpyArray *owner = array->base ? (NumpyArray *)array->base : array;
    if (Py_TYPE((PyObject *)owner) != NumpyType || !(owner->flags & NUMPY_OWNS_DATA) ||
        !equal(owner->dtype, array->dtype))
        return false;
    if (owner == array)
        return true;
    PyObject *size = PyObject_GetAttrString(array->dtype, "itemsize");
    Py_ssize_t record = size ? PyLong_AsSsize_t(size) : 0;
    Py_XDECREF(size);
    bool in_step = record > 0 && (array->data - owner->data) % record == 0;
    for (int axis = 0; in_step && axis < array->ndim; axis++)
        in_step = array->strides[axis] % record == 0;
    return in_step;
}

/* Where a buffer lies, and how it differs from what the plan expects. `dtype` is only borrowed. */
static struct side look_at(PyObject *object, const Plan *plan, bool written)
{
    PyObject *shape = written ? plan->out_shape : plan->shape;
    struct side side = {0};
    bool readonly;
    if (object == Py_None)
        return side;
    if (Py_TYPE(object) == BufferType) {
        Buffer *buffer = (Buffer *)object;
        side = (struct side){buffer->dtype, buffer->address, buffer->address + buffer->nbytes,
                             is_set(buffer->allocation) ? buffer->allocation : NULL, 0};
        if (!is_set(shape))
            return side;
        readonly = buffer->readonly;
        side.doubts |= buffer->runtime != plan->runtime ? OTHER_DEVICE : 0;
        side.doubts |= equal(buffer->shape, shape) ? 0 : OTHER_SHAPE;
        side.doubts |= is_set(buffer->strides) ? STRIDED | STAGED : 0;
    } else {
        NumpyArray *array = (NumpyArray *)object;
        side = (struct side){array->dtype, array->data,
                             array->data + (written ? plan->out_bytes : plan->in_bytes), NULL, 0};
        readonly = !(array->flags & NUMPY_WRITABLE);
        side.doubts |= has_shape(array, shape) ? 0 : OTHER_SHAPE;
        side.doubts |= array->flags & NUMPY_CONTIGUOUS ? 0 : STRIDED | STAGED;
        if (((Runtime *)plan->runtime)->context || !(array->flags & NUMPY_ALIGNED) ||
            (written && plan->has_gaps && !owns_padding(array)))
            side.doubts |= STAGED;
    }
    side.doubts |= equal(side.dtype, plan->dtype) ? 0 : OTHER_DTYPE | STAGED;
    side.doubts |= written && readonly ? READ_ONLY : 0;
    return side;
}

static bool is_buffer(PyObject *object)
{
    return object == Py_None || Py_TYPE(object) == NumpyType || Py_TYPE(object) == BufferType;
}

static bool makes_caller_wait(PyObject *object)
{
    return Py_TYPE(object) == BufferType ? ((Buffer *)object)->blocks : object != Py_None;
}

PyObject *bind_buffers(PyTypeObject *type, Plan *plan, PyObject *x, PyObject *out)
{
    if (!is_buffer(x) || !is_buffer(out))
        return PyErr_Format(PyExc_TypeError, "expected a Buffer, a NumPy array or None");
    Call *self = NEW_OBJECT(type, Call, target);
    if (!self)
        return NULL;
    assign(&self->plan, plan);
    assign(&self->source, x);
    assign(&self->target, out);
    self->in = look_at(x, plan, false);
    self->out = look_at(out, plan, true);
    Py_XINCREF(self->in.dtype);
    Py_XINCREF(self->out.dtype);
    self->blocks = plan->blocks || makes_caller_wait(x) || makes_caller_wait(out);
    /* A local copy has one plan for all sizes. */
    self->repeats = plan->repeats >= 0 ? plan->repeats : self->out.stop - self->out.start;

    bool overlap = plan->reads && plan->writes && self->in.start < self->out.stop &&
                   self->out.start < self->in.stop && self->in.start < self->in.stop &&
                   self->out.start < self->out.stop &&
                   self->out.start - self->in.start != plan->in_place;
    int doubts = (self->in.doubts & (OTHER_DEVICE | STRIDED)) | (self->out.doubts & ~STAGED);
    self->out.doubts |= overlap ? OVERLAP : 0;
    if (PyErr_Occurred() || ((doubts || overlap) && !ask(plan, "examine", self, NULL))) {
        Py_DECREF(self);
        return NULL;
    }
    /* A buffer that this rank does not use has been checked like any other, and can now go. */
    if (!plan->reads) {
        assign(&self->source, Py_None);
        Py_XDECREF(self->in.dtype);
        self->in = (struct side){0};
    }
    if (!plan->writes) {
        assign(&self->target, Py_None);
        Py_XDECREF(self->out.dtype);
        self->out = (struct side){0};
    }
    return (PyObject *)self;
}

/* Call(plan, x, out) */
PyObject *new_call(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    (void)keywords;
    if (!expect(PyTuple_Size(args), 3))
        return NULL;
    return bind_buffers(type, (Plan *)PyTuple_GetItem(args, 0), PyTuple_GetItem(args, 1), PyTuple_GetItem(args, 2));
}

static bool unchanged(PyObject *object, const struct side *before, const Plan *plan, bool written)
{
    if (Py_TYPE(object) != NumpyType)
        return true;
    struct side now = look_at(object, plan, written);
    return now.start == before->start && now.doubts == (before->doubts & ~OVERLAP) &&
           equal(now.dtype, before->dtype);
}

/* A NumPy array's shape, dtype and flags can be assigned to while its call is kept for later. */
bool look_again(Call *call)
{
    if (unchanged(call->source, &call->in, call->plan, false) &&
        unchanged(call->target, &call->out, call->plan, true))
        return true;
    return ask(call->plan, "refuse_changed", NULL, NULL);
}

/* unwrap(x): an Array's buffer, a plain NumPy array itself, or else None. */
PyObject *unwrap(PyObject *module, PyObject *x)
{
    (void)module;
    if (Py_TYPE(x) == NumpyType)
        return Py_NewRef(x);
    return Py_NewRef(PyObject_TypeCheck(x, HandleType) ? (PyObject *)((Handle *)x)->buffer : Py_None);
}

/* wrap(type, buffer): the reverse. */
static PyObject *wrap(FAST_ARGUMENTS)
{
    Handle *handle = expect(n, 2) ? NEW_OBJECT((PyTypeObject *)args[0], Handle, buffer) : NULL;
    if (handle)
        assign(&handle->buffer, args[1]);
    return (PyObject *)handle;
}

/* may_overlap(first, second), of two calls: false if the first's source is sure to lie apart from
 * the second's target. */
static PyObject *may_overlap(FAST_ARGUMENTS)
{
    if (!expect(n, 2))
        return NULL;
    const struct side *in = &((Call *)args[0])->in, *out = &((Call *)args[1])->out;
    return PyBool_FromLong(((in->doubts | out->doubts) & STRIDED) ||
                           (in->start < out->stop && out->start < in->stop));
}

static PyObject *ask_owns_padding(PyObject *module, PyObject *x)
{
    (void)module;
    bool owns = PyObject_TypeCheck(x, NumpyType) && owns_padding((NumpyArray *)x);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(owns);
}

PyMethodDef call_functions[] = {
    {"owns_padding", ask_owns_padding, METH_O, NULL},
    {"unwrap", unwrap, METH_O, NULL},
    {"wrap", FAST(wrap), NULL},
    {"may_overlap", FAST(may_overlap), NULL},
    {0},
};
