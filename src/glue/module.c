/* The module itself, and small things: Ctrl-C and a file in memory. */
#include "glue.h"

#include <linux/memfd.h>
#include <sys/syscall.h>
#include <unistd.h>

Py_ssize_t tuple_header, bytes_header;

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

static PyMethodDef functions[] = {
    {"swap_watcher", swap_watcher, METH_O,
     "Set what this thread calls while it waits in the host engine, and return the previous one."},
    {"raise_interruption", raise_interruption, METH_NOARGS,
     "Raise what a signal handler raised while this thread was in the host engine, if anything."},
    {"memfd_create", create_memfd, METH_O, "The descriptor of a new, empty file in memory."},
    {"convert_pointer", FAST(convert_pointer), "Convert an argument for ctypes."},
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
                          hook_functions, key_functions, launch_functions,
                          mpi_library_functions, mpi_round_functions, notice_functions, numpy_functions,
                          run_functions, scope_functions, size_functions, submit_functions, watch_functions};
    bool ok = module && find_headers() && add_objects(module) && add_tasks(module) && add_spans(module) &&
              !PyModule_AddIntConstant(module, "SIGNAL_HOOK", (long)run_signal_handlers);
    for (size_t i = 0; ok && i < sizeof all / sizeof *all; i++)
        ok = !PyModule_AddFunctions(module, all[i]);
    if (!ok)
        Py_CLEAR(module);
    return module;
}
