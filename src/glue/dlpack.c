/* DLPack capsules, in the versioned form and the old one.
 *
 * A deleter may be called from any thread, with or without the GIL, while an exception is pending
 * or after Python has shut down. A ctypes callback survives none of that, so this is C. */
#include "glue.h"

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
PyObject *export_dlpack(PyObject *module, PyObject *args)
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
        tensor.shape[axis] = PyLong_AsLongLong(PyTuple_GetItem(shape, axis));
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

static PyObject *tuple_of(const int64_t *values, int count)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        PyObject *item = PyLong_FromLongLong(values[i]);
        if (!item || PyTuple_SetItem(tuple, i, item))
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* Returns (owner, address, shape, strides or None, (code, bits, lanes), device_type, device_id,
 * flags or -1). The producer's deleter runs when `owner` is dropped. */
PyObject *import_dlpack(PyObject *module, PyObject *capsule)
{
    (void)module;
    bool is_versioned = PyCapsule_IsValid(capsule, VERSIONED);
    if (!is_versioned && !PyCapsule_IsValid(capsule, OLD))
        return PyErr_Format(PyExc_ValueError, "%R is not an unused DLPack capsule", capsule);
    void *pointer = PyCapsule_GetPointer(capsule, is_versioned ? VERSIONED : OLD);
    struct versioned_form *versioned = pointer;
    if (is_versioned && versioned->major != 1)
        return PyErr_Format(PyExc_ValueError, "the array speaks DLPack %u, and pynccl version 1",
                            versioned->major);
    const struct tensor *t = is_versioned ? &versioned->tensor : &((struct old_form *)pointer)->tensor;

    PyObject *owner = PyCapsule_New(pointer, is_versioned ? HELD_VERSIONED : HELD_OLD, call_deleter);
    if (!owner)
        return NULL;
    PyCapsule_SetName(capsule, is_versioned ? "used_dltensor_versioned" : "used_dltensor");
    return Py_BuildValue("NKNN(iii)iiL", owner, (unsigned long long)(uintptr_t)t->data + t->byte_offset,
                         tuple_of(t->shape, t->ndim),
                         t->strides ? tuple_of(t->strides, t->ndim) : Py_NewRef(Py_None), t->code,
                         t->bits, t->lanes, t->device_type, t->device_id,
                         is_versioned ? (long long)(versioned->flags & 0xffff) : -1LL);
}
