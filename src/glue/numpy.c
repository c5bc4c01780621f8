/* NumPy, through its binary interface. The module does not import it, because the C binding works
 * without it, and so building needs none of its headers either. */
#include "core.h"

PyTypeObject *NumpyType;

/* Two functions at their fixed places in NumPy's table. Each takes over the reference to its second argument. */
enum { NEW_FROM_DESCR = 94, SET_BASE_OBJECT = 282 };
static PyObject *(*new_from_descr)(PyTypeObject *type, PyObject *dtype, int ndim, const Py_ssize_t *shape,
                                   const Py_ssize_t *strides, void *data, int flags, PyObject *like);
static int (*set_base_object)(PyObject *array, PyObject *base);

/* An array over memory that `owner` keeps alive. Without `strides` it is in C order. */
PyObject *new_view(PyObject *owner, char *address, PyObject *dtype, int ndim, const Py_ssize_t *shape,
                   const Py_ssize_t *strides, bool writable)
{
    static max_align_t nothing; /* given no address, NumPy would allocate */
    PyObject *view = new_from_descr(NumpyType, Py_NewRef(dtype), ndim, shape, strides, address ? address : (char *)&nothing,
                                    writable ? NUMPY_WRITABLE : 0, NULL);
    if (view && set_base_object(view, Py_NewRef(owner)))
        Py_CLEAR(view);
    return view;
}

/* numpy_view(buffer). Of a GPU's memory, only the layout may be used. */
static PyObject *numpy_view(PyObject *module, PyObject *object)
{
    (void)module;
    const Buffer *buffer = (Buffer *)object;
    if (Py_TYPE(object) != BufferType || !PyTuple_Check(buffer->shape))
        return PyErr_Format(PyExc_TypeError, "expected a Buffer with a shape");
    Py_ssize_t shape[NUMPY_MOST_AXES], strides[NUMPY_MOST_AXES], ndim = LENGTH(buffer->shape);
    if (ndim > NUMPY_MOST_AXES)
        return PyErr_Format(PyExc_ValueError, "the array has %zd axes, and NumPy allows %d", ndim, NUMPY_MOST_AXES);
    for (Py_ssize_t axis = 0; axis < ndim; axis++) {
        shape[axis] = PyLong_AsSsize_t(item_of(buffer->shape, axis));
        strides[axis] = is_set(buffer->strides) ? PyLong_AsSsize_t(item_of(buffer->strides, axis)) : 0;
    }
    return PyErr_Occurred() ? NULL
                            : new_view(object, buffer->address, buffer->dtype, (int)ndim, shape,
                                       is_set(buffer->strides) ? strides : NULL, !buffer->readonly);
}

/* Guarded is a subclass of ndarray that adds nothing to its layout, so that an instance can become
 * a plain ndarray in place (_arrays/pending.py). Assigning to __class__ would do just this, but
 * Python allows that only between classes that were written in Python. */
static PyTypeObject *GuardedType;

static PyObject *unguard(PyObject *module, PyObject *array)
{
    (void)module;
    if (Py_TYPE(array) == GuardedType) {
        Py_SET_TYPE(array, NumpyType);
        Py_DECREF(GuardedType);
    }
    Py_RETURN_NONE;
}

/* use_numpy(ndarray, the capsule with NumPy's table): returns Guarded. */
static PyObject *use_numpy(FAST_ARGUMENTS)
{
    static PyType_Slot slots[] = {{0}};
    static PyType_Spec spec = {"pynccl._glue.Guarded", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    void **table = expect(n, 2) ? PyCapsule_GetPointer(args[1], NULL) : NULL;
    if (table && !GuardedType) {
        memcpy(&new_from_descr, &table[NEW_FROM_DESCR], sizeof new_from_descr);
        memcpy(&set_base_object, &table[SET_BASE_OBJECT], sizeof set_base_object);
        NumpyType = (PyTypeObject *)Py_NewRef(args[0]);
        GuardedType = (PyTypeObject *)PyType_FromSpecWithBases(&spec, args[0]);
    }
    return table ? Py_XNewRef((PyObject *)GuardedType) : NULL;
}

PyMethodDef numpy_functions[] = {
    {"numpy_view", numpy_view, METH_O, NULL},
    {"unguard", unguard, METH_O, NULL},
    {"use_numpy", FAST(use_numpy), NULL},
    {0},
};
