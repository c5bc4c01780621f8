/* pynccl._glue: the few things that are too slow, or not safe, in Python or through ctypes. */
#ifndef PYNCCL_GLUE_H
#define PYNCCL_GLUE_H

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

/* From Python 3.12 on, these objects are never freed, and some releases' headers return them without
 * a new reference. Python 3.11, which runs the same build, would then free them. */
#undef Py_RETURN_NONE
#undef Py_RETURN_TRUE
#undef Py_RETURN_FALSE
#undef Py_RETURN_NOTIMPLEMENTED
#define Py_RETURN_NONE return Py_NewRef(Py_None)
#define Py_RETURN_TRUE return Py_NewRef(Py_True)
#define Py_RETURN_FALSE return Py_NewRef(Py_False)
#define Py_RETURN_NOTIMPLEMENTED return Py_NewRef(Py_NotImplemented)

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <structmember.h>

/* Python's way to take a function that gets its arguments as a C array. */
#define FAST(function) (PyCFunction)(void (*)(void))function, METH_FASTCALL
#define FAST_ARGUMENTS PyObject *module __attribute__((unused)), PyObject *const *args, Py_ssize_t n

static inline bool expect(Py_ssize_t given, Py_ssize_t wanted)
{
    if (given != wanted)
        PyErr_Format(PyExc_TypeError, "expected %zd arguments", wanted);
    return given == wanted;
}

/* Python's stable interface has only checked functions for these two, which a launch would call some
 * forty times. The items of a tuple and of a bytes object follow their header, whose size Python tells. */
extern Py_ssize_t tuple_header, bytes_header;
static inline PyObject *item_of(PyObject *tuple, Py_ssize_t index) { return ((PyObject **)((char *)tuple + tuple_header))[index]; }
static inline char *bytes_of(PyObject *bytes) { return (char *)bytes + bytes_header; }

/* Points a field at `value`. Dropping the old object can run any Python code, so that comes last. */
static inline void assign(void *field, void *value)
{
    PyObject *before;
    memcpy(&before, field, sizeof before);
    Py_XINCREF((PyObject *)value);
    memcpy(field, &value, sizeof value);
    Py_XDECREF(before);
}

/* The starts of NumPy's PyArray_Descr and PyArrayObject, which are part of its binary interface. */
typedef struct {
    PyObject_HEAD
    PyTypeObject *scalar;
    char kind, code, byte_order, unused;
    int number;
    uint64_t flags;
    Py_ssize_t itemsize;
} NumpyDtype;
enum { NUMPY_PLAIN_NUMBERS = 17 }; /* a dtype with a lower number is bool, integer, float or complex */
typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    Py_ssize_t *shape, *strides;
    PyObject *base;
    NumpyDtype *dtype;
    int flags;
} NumpyArray;
enum { NUMPY_CONTIGUOUS = 0x1, NUMPY_OWNS_DATA = 0x4, NUMPY_ALIGNED = 0x100, NUMPY_WRITABLE = 0x400 };
enum { NUMPY_MOST_AXES = 64 };
extern PyTypeObject *NumpyType;

bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type);
bool add_objects(PyObject *module);
bool add_tasks(PyObject *module);
bool add_spans(PyObject *module);
bool look_around(void);
extern PyMethodDef call_functions[], deferred_functions[], dlpack_functions[], exit_functions[],
    hook_functions[], key_functions[], launch_functions[], mpi_library_functions[],
    mpi_round_functions[], notice_functions[], numpy_functions[], run_functions[], scope_functions[],
    size_functions[], submit_functions[], watch_functions[];

#endif
