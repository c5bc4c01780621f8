/* Two rare events that the next launch must hear of, though no Python may run when they happen.
 * Asking costs a launch one comparison each. */
#include <stdatomic.h>

#include "core.h"

/* ---- Much GPU memory has been dropped, so the cache may have outgrown its limit ---- */

enum { BYTES_BETWEEN_LOOKS = 64 << 20 };

Py_ssize_t launches_until_tidy; /* 0: never */

void note_cached(Py_ssize_t nbytes)
{
    static Py_ssize_t since_last_look;
    if ((since_last_look += nbytes) >= BYTES_BETWEEN_LOOKS) {
        since_last_look = 0;
        launches_until_tidy = 1;
    }
}

/* tidy_after(launches): when the cache is to be looked at again, unless more has been dropped. */
static PyObject *tidy_after(PyObject *module, PyObject *launches)
{
    (void)module;
    if (!launches_until_tidy)
        launches_until_tidy = PyLong_AsSsize_t(launches);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* ---- A CUDA graph with calls in it has been destroyed ---- */

struct ended_graph *_Atomic ended_graphs;

struct ended_graph {
    struct ended_graph *next;
    void *number;
};

/* CUDA calls this on a thread of its own, perhaps after the interpreter has ended. */
static void graph_has_ended(void *number)
{
    struct ended_graph *graph = malloc(sizeof *graph);
    if (!graph) /* then it counts as alive, which is safe */
        return;
    *graph = (struct ended_graph){ended_graphs, number};
    while (!atomic_compare_exchange_weak(&ended_graphs, &graph->next, graph))
        ;
}

static PyObject *graph_destructor(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    return PyLong_FromSize_t((size_t)graph_has_ended);
}

/* The number of a graph that has ended, or 0. The GIL keeps out other takers. */
static PyObject *take_ended_graph(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    struct ended_graph *graph = ended_graphs;
    while (graph && !atomic_compare_exchange_weak(&ended_graphs, &graph, graph->next))
        ;
    void *number = graph ? graph->number : NULL;
    free(graph);
    return PyLong_FromVoidPtr(number);
}

PyMethodDef notice_functions[] = {
    {"tidy_after", tidy_after, METH_O, NULL},
    {"graph_destructor", graph_destructor, METH_NOARGS, NULL},
    {"take_ended_graph", take_ended_graph, METH_NOARGS, NULL},
    {0},
};
