/* pynccl._glue: the few things that are too slow, or not safe, through ctypes. */
#ifndef PYNCCL_GLUE_H
#define PYNCCL_GLUE_H

#define Py_LIMITED_API 0x030b0000
#include <Python.h>

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DECLINED (-1) /* a shortcut has done nothing, and leaves the call to the general path */

extern PyType_Spec launch_spec, counters_spec, pooled_spec;
long call_shortcut(PyObject *shortcut, PyObject *x, PyObject *out, PyObject *sequence);

bool intern_inline_names(void);
PyObject *make_inline(PyObject *module, PyObject *args);
PyObject *make_prepared(PyObject *module, PyObject *args);

bool intern_block_names(void);
PyObject *convert_pointer(PyObject *module, PyObject *args);

PyObject *export_dlpack(PyObject *module, PyObject *args);
PyObject *import_dlpack(PyObject *module, PyObject *capsule);

#endif
