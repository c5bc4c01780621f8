/* The module itself, and small things: NumPy's memory, Ctrl-C, and a file in memory. */
#include "glue.h"

#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

PyTypeObject *NumpyType;
Py_ssize_t tuple_header, bytes_header;

static PyObject *address(PyObject *module, PyObject *object)
{
    (void)module;
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_STRIDES))
        return NULL;
    PyObject *result = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return result;
}

/* copy_bytes(array, address, into_array): between a contiguous NumPy array and CPU memory. */
static PyObject *copy_bytes(FAST_ARGUMENTS)
{
    Py_buffer view;
    bool into_array = expect(n, 3) && args[2] == Py_True;
    void *memory = PyErr_Occurred() ? NULL : PyLong_AsVoidPtr(args[1]);
    if (PyErr_Occurred() || PyObject_GetBuffer(args[0], &view, into_array ? PyBUF_WRITABLE : 0))
        return NULL;
    PyThreadState *state = view.len > 1 << 16 ? PyEval_SaveThread() : NULL;
    if (view.len)
        memcpy(into_array ? view.buf : memory, into_array ? memory : view.buf, (size_t)view.len);
    if (state)
        PyEval_RestoreThread(state);
    PyBuffer_Release(&view);
    Py_RETURN_NONE;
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

/* Python runs signal handlers between bytecodes, and ctypes turns an exception in a converter into
 * ArgumentError. This converter runs no bytecode, so Ctrl-C waits until it is over.
 * (for_int, otherwise, value) -> (for_int if isinstance(value, int) else otherwise)(value) */
static PyObject *convert_pointer(FAST_ARGUMENTS)
{
    if (!expect(n, 3))
        return NULL;
    return PyObject_CallFunctionObjArgs(args[PyLong_Check(args[2]) ? 0 : 1], args[2], NULL);
}

/* Python runs signal handlers only when asked to. The host engine asks through this function
 * while it waits, and the thread's watcher, if it has one, gets a turn too. What either raises is
 * put aside until the engine has returned. */
static _Thread_local PyObject *raised_type, *raised_value, *raised_traceback, *watcher;

static int run_signal_handlers(void)
{
    if (raised_type || !Py_IsInitialized())
        return raised_type != NULL;
    PyGILState_STATE gil = PyGILState_Ensure();
    if (!PyErr_CheckSignals() && look_around() && watcher)
        Py_XDECREF(PyObject_CallNoArgs(watcher));
    if (PyErr_Occurred())
        PyErr_Fetch(&raised_type, &raised_value, &raised_traceback);
    PyGILState_Release(gil);
    return raised_type != NULL;
}

static PyObject *swap_watcher(PyObject *module, PyObject *function)
{
    (void)module;
    PyObject *before = watcher ? watcher : Py_NewRef(Py_None);
    watcher = function == Py_None ? NULL : Py_NewRef(function);
    return before;
}

static PyObject *raise_interruption(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    if (!raised_type)
        Py_RETURN_NONE;
    PyErr_Restore(raised_type, raised_value, raised_traceback);
    raised_type = raised_value = raised_traceback = NULL;
    return NULL;
}

/* A Python that was built for glibc before 2.27, as conda-forge's is, has no os.memfd_create. */
static PyObject *create_memfd(PyObject *module, PyObject *name)
{
    (void)module;
    const char *text = PyUnicode_AsUTF8AndSize(name, NULL);
    if (!text)
        return NULL;
    long descriptor = syscall(SYS_memfd_create, text, MFD_CLOEXEC);
    return descriptor < 0 ? PyErr_SetFromErrno(PyExc_OSError) : PyLong_FromLong(descriptor);
}

/* The module does not import NumPy itself, because the C binding works without it. */
static PyObject *use_numpy(PyObject *module, PyObject *ndarray)
{
    (void)module;
    static PyType_Slot slots[] = {{0}};
    static PyType_Spec spec = {"pynccl._glue.Guarded", 0, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
    if (!GuardedType) {
        NumpyType = (PyTypeObject *)Py_NewRef(ndarray);
        GuardedType = (PyTypeObject *)PyType_FromSpecWithBases(&spec, ndarray);
    }
    return Py_XNewRef((PyObject *)GuardedType);
}

static PyMethodDef functions[] = {
    {"address", address, METH_O, "The address of a buffer's first element."},
    {"swap_watcher", swap_watcher, METH_O,
     "Set what this thread calls while it waits in the host engine, and return the previous one."},
    {"raise_interruption", raise_interruption, METH_NOARGS,
     "Raise what a signal handler raised while this thread was in the host engine, if anything."},
    {"memfd_create", create_memfd, METH_O, "The descriptor of a new, empty file in memory."},
    {"copy_bytes", FAST(copy_bytes), "Copy between a NumPy array and an address."},
    {"unguard", unguard, METH_O, "Turn a Guarded into a plain NumPy array."},
    {"convert_pointer", FAST(convert_pointer), "Convert an argument for ctypes."},
    {"use_numpy", use_numpy, METH_O, "Name NumPy's array type, and return the subclass Guarded."},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "pynccl._glue", .m_size = -1, .m_methods = functions,
};

bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && !PyModule_AddType(module, *type);
}

static bool find_headers(void)
{
    PyObject *size = PyObject_GetAttrString((PyObject *)&PyTuple_Type, "__basicsize__");
    PyObject *bytes = size ? PyBytes_FromString("") : NULL;
    tuple_header = bytes ? PyLong_AsSsize_t(size) : 0;
    bytes_header = bytes ? PyBytes_AsString(bytes) - (char *)bytes : 0;
    Py_XDECREF(size);
    Py_XDECREF(bytes);
    return tuple_header > 0;
}

PyMODINIT_FUNC PyInit__glue(void)
{
    PyObject *module = PyModule_Create(&definition);
    PyMethodDef *all[] = {call_functions, deferred_functions, dlpack_functions, exit_functions,
                          group_functions, hook_functions, key_functions, launch_functions,
                          mpi_library_functions, mpi_round_functions, notice_functions, run_functions,
                          scope_functions, size_functions, submit_functions, watch_functions};
    bool ok = module && find_headers() && add_objects(module) && add_tasks(module) && add_spans(module) &&
              !PyModule_AddIntConstant(module, "SIGNAL_HOOK", (long)run_signal_handlers);
    for (size_t i = 0; ok && i < sizeof all / sizeof *all; i++)
        ok = !PyModule_AddFunctions(module, all[i]);
    if (!ok)
        Py_CLEAR(module);
    return module;
}
