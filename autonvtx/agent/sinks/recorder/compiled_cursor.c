/* cursor.py's Cursor in C. The GIL is the lock: no Python runs while a record is written. */

#include <Python.h>
#include <structmember.h>

#include <pthread.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#if defined(Py_GIL_DISABLED) || defined(PYPY_VERSION) || !defined(__linux__) || !PY_LITTLE_ENDIAN
#error "needs CPython with a GIL, on little-endian Linux"
#endif

#define NO_STEP (-1)

/* layout.RANGE */
typedef struct {
    int64_t start, end, payload, step;
    uint32_t thread, label;
} Record;

typedef struct {
    PyObject_HEAD
    Py_buffer chunk;
    Py_ssize_t used;
    long long step, step_start;
} Cursor;

static __thread uint32_t known_thread;

static void forget_thread(void) { known_thread = 0; }

static uint32_t this_thread(void) {
    if (!known_thread) known_thread = (uint32_t)syscall(SYS_gettid);
    return known_thread;
}

static int64_t monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static int place(Cursor *cursor, const Record *record) {
    if (cursor->chunk.len - cursor->used < (Py_ssize_t)sizeof *record) return 0;
    char *at = (char *)cursor->chunk.buf + cursor->used;
    cursor->used += sizeof *record;
    /* The label comes last, so that a record cut short by SIGKILL has none. */
    memcpy(at, record, offsetof(Record, label));
    __atomic_thread_fence(__ATOMIC_RELEASE);
    memcpy(at + offsetof(Record, label), &record->label, sizeof record->label);
    return 1;
}

/* `bound` is the tuple (cursor, label_id, otherwise). */
static PyObject *end(PyObject *bound, PyObject *token) {
    long long start = PyLong_AsLongLong(token);
    if (start == -1 && PyErr_Occurred()) return NULL;
    Cursor *cursor = (Cursor *)PyTuple_GET_ITEM(bound, 0);
    uint32_t label = (uint32_t)PyLong_AsUnsignedLongMask(PyTuple_GET_ITEM(bound, 1));
    Record record = {start, monotonic_ns(), 0, cursor->step, this_thread(), label};
    if (start >= cursor->step_start && place(cursor, &record)) Py_RETURN_NONE;
    return PyObject_CallOneArg(PyTuple_GET_ITEM(bound, 2), token);
}

static PyObject *ender(PyObject *self, PyObject *args) {
    static PyMethodDef definition = {"end", end, METH_O, NULL};
    PyObject *label, *otherwise;
    if (!PyArg_ParseTuple(args, "O!O", &PyLong_Type, &label, &otherwise)) return NULL;
    PyObject *bound = PyTuple_Pack(3, self, label, otherwise);
    if (!bound) return NULL;
    PyObject *function = PyCFunction_New(&definition, bound);
    Py_DECREF(bound);
    return function;
}

static PyObject *put(PyObject *self, PyObject *bytes) {
    Record record;
    if (!PyBytes_Check(bytes) || PyBytes_GET_SIZE(bytes) != sizeof record) {
        PyErr_SetString(PyExc_ValueError, "not one record's bytes");
        return NULL;
    }
    memcpy(&record, PyBytes_AS_STRING(bytes), sizeof record);
    return PyBool_FromLong(place((Cursor *)self, &record));
}

static PyObject *move_to(PyObject *self, PyObject *memory) {
    Cursor *cursor = (Cursor *)self;
    Py_buffer next;
    if (PyObject_GetBuffer(memory, &next, PyBUF_WRITABLE) < 0) return NULL;
    /* Letting go runs Python, and so other threads: they must find the new chunk in place. */
    Py_buffer last = cursor->chunk;
    cursor->chunk = next;
    cursor->used = 0;
    PyBuffer_Release(&last);
    Py_RETURN_NONE;
}

static PyObject *thread_id(PyObject *Py_UNUSED(self), PyObject *Py_UNUSED(none)) {
    return PyLong_FromUnsignedLong(this_thread());
}

static PyObject *create(PyTypeObject *type, PyObject *Py_UNUSED(a), PyObject *Py_UNUSED(k)) {
    Cursor *cursor = (Cursor *)type->tp_alloc(type, 0);
    if (cursor) cursor->step = NO_STEP;
    return (PyObject *)cursor;
}

static void destroy(PyObject *self) {
    PyBuffer_Release(&((Cursor *)self)->chunk);
    Py_TYPE(self)->tp_free(self);
}

static PyTypeObject cursor_type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "autonvtx.agent.sinks.recorder.compiled_cursor.Cursor",
    .tp_basicsize = sizeof(Cursor),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = create,
    .tp_dealloc = destroy,
    .tp_methods = (PyMethodDef[]){
        {"move_to", move_to, METH_O, NULL},
        {"put", put, METH_O, NULL},
        {"thread_id", thread_id, METH_NOARGS, NULL},
        {"ender", ender, METH_VARARGS, NULL},
        {0},
    },
    .tp_members = (PyMemberDef[]){
        {"step", T_LONGLONG, offsetof(Cursor, step), 0, NULL},
        {"step_start", T_LONGLONG, offsetof(Cursor, step_start), 0, NULL},
        {0},
    },
};

PyMODINIT_FUNC PyInit_compiled_cursor(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "compiled_cursor", .m_size = -1};
    if (pthread_atfork(NULL, NULL, forget_thread)) {
        PyErr_SetString(PyExc_ImportError, "cannot follow forks");
        return NULL;
    }
    PyObject *module = PyModule_Create(&definition);
    if (module && PyModule_AddType(module, &cursor_type) < 0) Py_CLEAR(module);
    return module;
}
