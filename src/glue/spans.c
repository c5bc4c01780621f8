/* Spans: ranges of addresses, with a quick way to find those that overlap another range.
 * A group keeps what its calls read and write in two of them (_arrays/claims.py).
 *
 * It is a treap: a search tree by `start`, kept shallow by giving each node a random priority. */
#include "core.h"

struct node {
    uintptr_t start, stop;
    uintptr_t reach; /* the largest `stop` here or below */
    uint64_t priority;
    PyObject *item;
    struct node *child[2];
};

typedef struct {
    PyObject_HEAD
    struct node *root;
    uint64_t random;
} Spans;

static struct node *with_reach(struct node *node)
{
    node->reach = node->stop;
    for (int side = 0; side < 2; side++)
        if (node->child[side] && node->child[side]->reach > node->reach)
            node->reach = node->child[side]->reach;
    return node;
}

static struct node *insert(struct node *root, struct node *node)
{
    if (!root)
        return node;
    int side = node->start >= root->start;
    struct node *child = root->child[side] = insert(root->child[side], node);
    if (child->priority <= root->priority)
        return with_reach(root);
    root->child[side] = child->child[!side]; /* rotate the child up */
    child->child[!side] = with_reach(root);
    return with_reach(child);
}

static bool add(Spans *self, uintptr_t start, uintptr_t stop, PyObject *item)
{
    if (start >= stop)
        return true;
    struct node *node = PyMem_Malloc(sizeof *node);
    if (!node)
        return PyErr_NoMemory();
    self->random = self->random * 6364136223846793005u + 1442695040888963407u;
    *node = (struct node){start, stop, stop, self->random, Py_NewRef(item), {NULL, NULL}};
    self->root = insert(self->root, node);
    return true;
}

/* Whether any range overlaps this one. If `found` is a list, the items of all are added to it. */
static bool find(const struct node *node, uintptr_t start, uintptr_t stop, PyObject *found)
{
    if (!node || node->reach <= start || start >= stop)
        return false;
    bool any = find(node->child[0], start, stop, found);
    if (node->start >= stop || (any && !found))
        return any;
    if (start < node->stop && (!found || PyList_Append(found, node->item)))
        return true;
    return find(node->child[1], start, stop, found) || any || start < node->stop;
}

static void destroy(struct node *node)
{
    if (node) {
        destroy(node->child[0]);
        destroy(node->child[1]);
        Py_DECREF(node->item);
        PyMem_Free(node);
    }
}

static void spans_dealloc(Spans *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    destroy(self->root);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* add(start, stop, item) */
static PyObject *spans_add(PyObject *self, PyObject *args)
{
    unsigned long long start, stop;
    PyObject *item;
    bool ok = PyArg_ParseTuple(args, "KKO", &start, &stop, &item) && add((Spans *)self, start, stop, item);
    return ok ? Py_NewRef(Py_None) : NULL;
}

/* find(start, stop): the items whose ranges overlap this one. */
static PyObject *spans_find(PyObject *self, PyObject *args)
{
    unsigned long long start, stop;
    PyObject *found = PyArg_ParseTuple(args, "KK", &start, &stop) ? PyList_New(0) : NULL;
    if (found && find(((Spans *)self)->root, start, stop, found) && PyErr_Occurred())
        Py_CLEAR(found);
    return found;
}

/* If the calls' buffers are contiguous and clear of every range that they could race with, this adds
 * them and returns 1. */
int claim_spans(PyObject *read, PyObject *written, PyObject *calls)
{
    Spans *writes = (Spans *)written, *reads = (Spans *)read;
    Py_ssize_t count = PyTuple_Size(calls);
#define RANGE(side) (uintptr_t)call->side.start, (uintptr_t)call->side.stop
    for (Py_ssize_t i = 0; i < count; i++) {
        Call *call = (Call *)PyTuple_GetItem(calls, i);
        if (((call->in.doubts | call->out.doubts) & STRIDED) || find(writes->root, RANGE(in), NULL) ||
            find(writes->root, RANGE(out), NULL) || find(reads->root, RANGE(out), NULL))
            return 0;
    }
    for (Py_ssize_t i = 0; i < count; i++) {
        Call *call = (Call *)PyTuple_GetItem(calls, i);
        if (!add(reads, RANGE(in), (PyObject *)call) || !add(writes, RANGE(out), (PyObject *)call))
            return -1;
    }
    return 1;
}

/* writes.claim(reads, calls) */
static PyObject *spans_claim(PyObject *self, PyObject *const *args, Py_ssize_t n)
{
    int claimed = expect(n, 2) ? claim_spans(args[0], self, args[1]) : -1;
    return claimed < 0 ? NULL : PyBool_FromLong(claimed);
}

bool add_spans(PyObject *module)
{
    static PyMethodDef methods[] = {
        {"add", spans_add, METH_VARARGS, NULL},
        {"find", spans_find, METH_VARARGS, NULL},
        {"claim", FAST(spans_claim), NULL},
        {0},
    };
    static PyType_Slot slots[] = {{Py_tp_dealloc, spans_dealloc}, {Py_tp_methods, methods}, {0}};
    static PyType_Spec spec = {"pynccl._glue.Spans", sizeof(Spans), 0, Py_TPFLAGS_DEFAULT, slots};
    static PyTypeObject *type;
    return add_type(module, &spec, &type);
}
