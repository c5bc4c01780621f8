/* The functions that C calls in Python. They are bound once, so a missing one fails the import. */
#include "core.h"

struct hooks hooks;

static PyObject *set_hooks(PyObject *module, PyObject *source)
{
    (void)module;
    struct hooks found = {0};
#define AND_FIND(name) && (found.name = PyObject_GetAttrString(source, #name))
    if (!(true HOOKS(AND_FIND)))
        return NULL;
    hooks = found;
    Py_RETURN_NONE;
}

PyMethodDef hook_functions[] = {{"set_hooks", set_hooks, METH_O, NULL}, {0}};
