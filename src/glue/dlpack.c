/* DLPack: capsules in the versioned form and the old one, and the table of C functions.
 *
 * A deleter may be called from any thread, with or without the GIL, while an exception is pending
 * or after Python has shut down. A ctypes callback survives none of that, so this is C. */
#include "core.h"

struct tensor {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct old_form {
    struct tensor tensor;
    void *owner;
    void (*deleter)(struct old_form *);
};

struct versioned_form {
    uint32_t major, minor;
    void *owner;
    void (*deleter)(struct versioned_form *);
    uint64_t flags;
    struct tensor tensor;
};

enum { DLPACK_CPU = 1 };

static const char OLD[] = "dltensor", VERSIONED[] = "dltensor_versioned";
static const char HELD_OLD[] = "pynccl.dltensor", HELD_VERSIONED[] = "pynccl.dltensor_versioned";

/* Serves as the destructor of an exported capsule that nobody consumed, and of an imported one. */
static void call_deleter(PyObject *capsule)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    const char *name = PyCapsule_GetName(capsule);
    void *pointer = PyCapsule_GetPointer(capsule, name);
    struct old_form *old = pointer;
    struct versioned_form *versioned = pointer;
    if (name && (!strcmp(name, OLD) || name == HELD_OLD) && old->deleter)
        old->deleter(old);
    else if (name && (!strcmp(name, VERSIONED) || name == HELD_VERSIONED) && versioned->deleter)
        versioned->deleter(versioned);
    PyErr_Restore(type, value, traceback);
}

/* ---- Export ---- */

struct export {
    union {
        struct old_form old;
        struct versioned_form versioned;
    };
    int64_t sizes[]; /* the shape, then the strides */
};

static void release(void *export, PyObject *owner)
{
    if (Py_IsInitialized()) {
        PyGILState_STATE gil = PyGILState_Ensure();
        Py_DECREF(owner);
        PyGILState_Release(gil);
    }
    free(export);
}

static void delete_old(struct old_form *self) { release(self, self->owner); }
static void delete_versioned(struct versioned_form *self) { release(self, self->owner); }

/* export_dlpack(owner, address, shape, code, bits, device_type, device_id, versioned, flags) */
static PyObject *export_dlpack(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *owner, *shape;
    unsigned long long address, flags;
    int versioned;
    struct tensor tensor = {.lanes = 1};
    if (!PyArg_ParseTuple(args, "OKO!bbiipK", &owner, &address, &PyTuple_Type, &shape, &tensor.code,
                          &tensor.bits, &tensor.device_type, &tensor.device_id, &versioned, &flags))
        return NULL;
    tensor.ndim = (int32_t)PyTuple_Size(shape);
    struct export *export = malloc(sizeof *export + 2 * (size_t)tensor.ndim * sizeof(int64_t));
    if (!export)
        return PyErr_NoMemory();
    tensor.data = (void *)(uintptr_t)address;
    tensor.shape = export->sizes;
    tensor.strides = export->sizes + tensor.ndim;
    int64_t stride = 1;
    for (int axis = tensor.ndim - 1; axis >= 0; axis--) {
        tensor.shape[axis] = PyLong_AsLongLong(item_of(shape, axis));
        tensor.strides[axis] = stride;
        stride *= tensor.shape[axis] ? tensor.shape[axis] : 1;
    }
    if (versioned)
        export->versioned = (struct versioned_form){1, 1, owner, delete_versioned, flags, tensor};
    else
        export->old = (struct old_form){tensor, owner, delete_old};
    PyObject *capsule =
        PyErr_Occurred() ? NULL : PyCapsule_New(export, versioned ? VERSIONED : OLD, call_deleter);
    if (capsule)
        Py_INCREF(owner);
    else
        free(export);
    return capsule;
}

/* ---- Import ---- */

static PyObject *tuple_of(const int64_t *values, int count, int64_t factor)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = PyLong_FromLongLong(values[i] * factor);
        if (!item || PyTuple_SetItem(tuple, i, item))
            Py_CLEAR(tuple);
    }
    return tuple;
}

static bool in_c_order(const struct tensor *tensor)
{
    uint64_t expected = 1;
    for (int axis = tensor->ndim - 1; tensor->strides && axis >= 0; axis--) {
        if (tensor->shape[axis] != 1 && (uint64_t)tensor->strides[axis] != expected)
            return false;
        expected *= (uint64_t)tensor->shape[axis];
    }
    return true;
}

/* Marks a capsule as used. The producer's deleter runs when the returned owner is dropped. */
static PyObject *take_over(PyObject *capsule, void *form, bool is_versioned)
{
    PyObject *owner = PyCapsule_New(form, is_versioned ? HELD_VERSIONED : HELD_OLD, call_deleter);
    if (owner)
        PyCapsule_SetName(capsule, is_versioned ? "used_dltensor_versioned" : "used_dltensor");
    return owner;
}

static bool is_known(const struct versioned_form *form)
{
    if (form->major != 1)
        PyErr_Format(PyExc_ValueError, "the array speaks DLPack %u, and pynccl version 1", form->major);
    return form->major == 1;
}

/* import_dlpack(capsule): returns (owner, address, shape, strides in bytes or None for C order,
 * (code, bits, lanes), device_type, device_id, flags or -1). */
static PyObject *import_dlpack(PyObject *module, PyObject *capsule)
{
    (void)module;
    bool is_versioned = PyCapsule_IsValid(capsule, VERSIONED);
    if (!is_versioned && !PyCapsule_IsValid(capsule, OLD))
        return PyErr_Format(PyExc_ValueError, "%R is not an unused DLPack capsule", capsule);
    void *pointer = PyCapsule_GetPointer(capsule, is_versioned ? VERSIONED : OLD);
    struct versioned_form *versioned = pointer;
    PyObject *owner = !is_versioned || is_known(versioned) ? take_over(capsule, pointer, is_versioned) : NULL;
    if (!owner)
        return NULL;
    const struct tensor *t = is_versioned ? &versioned->tensor : &((struct old_form *)pointer)->tensor;
    return Py_BuildValue("NKNN(iii)iiL", owner, (unsigned long long)(uintptr_t)t->data + t->byte_offset,
                         tuple_of(t->shape, t->ndim, 1),
                         in_c_order(t) ? Py_NewRef(Py_None) : tuple_of(t->strides, t->ndim, t->bits / 8),
                         t->code, t->bits, t->lanes, t->device_type, t->device_id,
                         is_versioned ? (long long)(versioned->flags & 0xffff) : -1LL);
}

static char *address_in(const struct tensor *t) { return (char *)((uintptr_t)t->data + t->byte_offset); }

/* The dtype that `dtypes` has under 256 * code + bits, borrowed, if the array is writable and
 * aligned. Otherwise NULL, with an exception only if memory has run out. */
static PyObject *plain_dtype(const struct versioned_form *form, PyObject *dtypes)
{
    const struct tensor *t = &form->tensor;
    if (form->major != 1 || form->flags || t->lanes != 1 || !t->data)
        return NULL;
    PyObject *key = PyLong_FromLong(256 * t->code + t->bits);
    PyObject *dtype = key ? PyDict_GetItem(dtypes, key) : NULL;
    Py_XDECREF(key);
    return dtype && (uintptr_t)address_in(t) % (t->bits / 8) == 0 ? dtype : NULL;
}

/* plain_buffer(capsule, runtime, dtypes): the capsule's array as a Buffer for one call, if it is
 * contiguous and has a plain dtype. Otherwise None, and the capsule is left for Python to look at. */
static PyObject *plain_buffer(FAST_ARGUMENTS)
{
    if (!expect(n, 3))
        return NULL;
    struct versioned_form *form =
        PyCapsule_IsValid(args[0], VERSIONED) ? PyCapsule_GetPointer(args[0], VERSIONED) : NULL;
    PyObject *dtype = form ? plain_dtype(form, args[2]) : NULL;
    if (!dtype || !in_c_order(&form->tensor))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);

    const struct tensor *t = &form->tensor;
    Buffer *buffer = NEW_OBJECT(BufferType, Buffer, producer);
    PyObject *shape = buffer ? tuple_of(t->shape, t->ndim, 1) : NULL;
    PyObject *owner = shape ? take_over(args[0], form, true) : NULL;
    if (owner) {
        assign(&buffer->runtime, args[1]);
        assign(&buffer->shape, shape);
        assign(&buffer->dtype, dtype);
        assign(&buffer->owner, owner);
        buffer->address = address_in(t);
        buffer->nbytes = t->bits / 8;
        for (int axis = 0; axis < t->ndim; axis++)
            buffer->nbytes *= t->shape[axis];
    } else {
        Py_CLEAR(buffer);
    }
    Py_XDECREF(shape);
    Py_XDECREF(owner);
    return (PyObject *)buffer;
}

/* ---- The C exchange API: a table that the producer's type offers. It orders no stream. ---- */

static const char TABLE[] = "dlpack_exchange_api";

struct table {
    uint32_t major, minor;
    struct table *older;
    void *allocate;
    int (*export)(void *array, struct versioned_form **form);
    void *import;
    int (*describe)(void *array, struct tensor *tensor); /* optional; it takes no reference */
    int (*current_stream)(int32_t device_type, int32_t device_id, void **stream);
};

/* NULL if it has no version that is known here. */
static struct table *table_in(PyObject *capsule)
{
    struct table *table = PyCapsule_IsValid(capsule, TABLE) ? PyCapsule_GetPointer(capsule, TABLE) : NULL;
    while (table && table->major != 1)
        table = table->older;
    return table;
}

/* exchange_dlpack(table, array): returns (capsule, device_type, device_id, the stream that the
 * producer works on now), or None if the table is of no version that is known here. */
static PyObject *exchange_dlpack(FAST_ARGUMENTS)
{
    if (!expect(n, 2))
        return NULL;
    struct table *table = table_in(args[0]);
    if (!table)
        Py_RETURN_NONE;
    struct versioned_form *form = NULL;
    if (table->export(args[1], &form))
        return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_BufferError, "the export failed");
    PyObject *capsule = PyCapsule_New(form, VERSIONED, call_deleter);
    if (!capsule)
        return NULL;
    const struct tensor *t = &form->tensor;
    void *stream = NULL;
    if (is_known(form) && !table->current_stream(t->device_type, t->device_id, &stream))
        return Py_BuildValue("NiiN", capsule, t->device_type, t->device_id, PyLong_FromVoidPtr(stream));
    Py_DECREF(capsule);
    return PyErr_Occurred() ? NULL : PyErr_Format(PyExc_BufferError, "it names no stream");
}

/* Clears the producer's exception, since Python will ask again and word it. Ctrl-C's stays. */
static bool forgive_refusal(void)
{
    if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
        PyErr_Clear();
    return !PyErr_Occurred();
}

/* NULL without an exception if it is not a plain array in CPU memory. */
static PyObject *cpu_view(const struct table *table, PyObject *array, PyObject *dtypes)
{
    struct versioned_form *form = NULL;
    if (table->export(array, &form))
        return forgive_refusal(), NULL;
    PyObject *owner = PyCapsule_New(form, HELD_VERSIONED, call_deleter), *view = NULL;
    PyObject *dtype = owner ? plain_dtype(form, dtypes) : NULL;
    const struct tensor *t = &form->tensor;
    if (dtype && t->device_type == DLPACK_CPU && t->ndim <= NUMPY_MOST_AXES) {
        Py_ssize_t shape[NUMPY_MOST_AXES], strides[NUMPY_MOST_AXES];
        for (int axis = 0; axis < t->ndim; axis++) {
            shape[axis] = t->shape[axis];
            strides[axis] = t->strides ? t->strides[axis] * (t->bits / 8) : 0;
        }
        view = new_view(owner, address_in(t), dtype, t->ndim, shape, t->strides ? strides : NULL, true);
    }
    Py_XDECREF(owner);
    return view;
}

/* cpu_views(table, arrays, dtypes): a list with a NumPy array over the memory of each array in the
 * tuple. None unless all are in CPU memory and have a plain dtype. */
static PyObject *cpu_views(FAST_ARGUMENTS)
{
    if (!expect(n, 3))
        return NULL;
    const struct table *table = table_in(args[0]);
    PyObject *views = table ? PyList_New(LENGTH(args[1])) : NULL;
    for (Py_ssize_t i = 0; views && i < LENGTH(args[1]); i++) {
        PyObject *view = cpu_view(table, item_of(args[1], i), args[2]);
        if (!view || PyList_SetItem(views, i, view))
            Py_CLEAR(views);
    }
    return views || PyErr_Occurred() ? views : Py_NewRef(Py_None);
}

/* hash_layouts(table, arrays): a number that changes when an array in the tuple gets other memory,
 * another layout or another dtype. None if the table cannot tell. */
static PyObject *hash_layouts(FAST_ARGUMENTS)
{
    if (!expect(n, 2))
        return NULL;
    const struct table *table = table_in(args[0]);
    if (!table || !table->describe)
        Py_RETURN_NONE;
    uint64_t hash = 0;
    for (Py_ssize_t i = 0; i < LENGTH(args[1]); i++) {
        struct tensor t;
        if (table->describe(item_of(args[1], i), &t))
            return forgive_refusal() ? Py_NewRef(Py_None) : NULL;
        hash = mix(mix(hash, (uintptr_t)address_in(&t)), (uint64_t)t.ndim << 16 | t.code << 8 | t.bits);
        for (int axis = 0; axis < t.ndim; axis++)
            hash = mix(mix(hash, (uint64_t)t.shape[axis]), t.strides ? (uint64_t)t.strides[axis] : 0);
    }
    return PyLong_FromUnsignedLongLong(hash);
}

/* is_current(runtime): whether producers that look for this thread's GPU will find that one. */
static PyObject *is_current(PyObject *module, PyObject *object)
{
    (void)module;
    Runtime *runtime = (Runtime *)object;
    void *current = NULL;
    bool answered = runtime->context && !runtime->forked && !runtime->cuCtxGetCurrent(&current);
    return PyBool_FromLong(answered && current == runtime->context);
}

PyMethodDef dlpack_functions[] = {
    {"export_dlpack", export_dlpack, METH_VARARGS, NULL},
    {"import_dlpack", import_dlpack, METH_O, NULL},
    {"plain_buffer", FAST(plain_buffer), NULL},
    {"exchange_dlpack", FAST(exchange_dlpack), NULL},
    {"cpu_views", FAST(cpu_views), NULL},
    {"hash_layouts", FAST(hash_layouts), NULL},
    {"is_current", is_current, METH_O, NULL},
    {0},
};
