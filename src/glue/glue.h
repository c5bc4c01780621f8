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

extern PyType_Spec launch_spec;

PyObject *export_dlpack(PyObject *module, PyObject *args);
PyObject *import_dlpack(PyObject *module, PyObject *capsule);

#endif
