/* calls.py in C. It runs when a layer's work has left the caches cold, where Python is slow. */

#include <Python.h>
#include <stddef.h>

#if defined(Py_GIL_DISABLED) || defined(PYPY_VERSION)
#error "needs CPython with a GIL"
#endif

#define MOST_LEVELS 3
#define MOST_REMEMBERED 256
#define MOST_HOOKS 16384
#define MOST_VALUES 16 /* `values_in` gives no more */

/* Here a kit is a tuple of these attributes of kit.py's. */
#define KIT_FIELDS(X) \
    X(board) X(error) X(local) X(places) X(add_model) X(model_called) X(forward_pair) \
    X(backward_pair) X(tensor) X(is_watched) X(unwatched) X(values_in) X(next_number) \
    X(new_carrier) X(pass_id) X(passes) X(pass_begins)
#define OTHER_NAMES(X) \
    X(forward) X(backward) X(thread) X(emitting) X(grad_fn) X(_sequence_nr) \
    X(_register_hook_dict) X(__enter__)
#define AS_INDEX(word) AT_##word,
#define AS_TEXT(word) #word,
enum { KIT_FIELDS(AS_INDEX) KIT_SIZE, LAST_FIELD = KIT_SIZE - 1, OTHER_NAMES(AS_INDEX) NAMES };
static PyObject *names[NAMES], *zero;
#define NAME(word) names[AT_##word]
#define KIT(word) PyTuple_GET_ITEM(kit, AT_##word)

/* A variable that lets go of its reference when its block ends. */
static void release(void *variable) { Py_XDECREF(*(PyObject **)variable); }
#define OWNED __attribute__((cleanup(release)))

typedef struct Call Call;

typedef struct {
    PyObject_HEAD
    Call *call;
    PyObject *hooks, *hooked;
    Py_ssize_t at, unused;
    void *seen;
    long long seen_at;
    int hooks_now;
} Thread;

/* The collector need not know of it: only while it is open does it have a thread. */
struct Call {
    PyObject_HEAD
    Call *parent;
    Thread *thread;
    PyObject *place, *end, *token;
    long long first, past;
};

typedef struct {
    PyObject_HEAD
    vectorcallfunc run;
    PyObject *kit, *carrier, *table;
    Call *owner;
    long long number;
} Hook;

static int traverse_thread(PyObject *self, visitproc visit, void *arg) {
    Py_VISIT(((Thread *)self)->hooks);
    return 0;
}

/* Each hook and its table refer to each other. A hook that a node still has goes on working. */
static void replace_hooks(Thread *thread, PyObject *others) {
    OWNED PyObject *hooks = thread->hooks;
    thread->hooks = others;
    for (Py_ssize_t at = 0; hooks && at < PyList_GET_SIZE(hooks); at++) {
        Hook *hook = (Hook *)PyList_GET_ITEM(hooks, at);
        Py_CLEAR(hook->carrier);
        Py_CLEAR(hook->table);
    }
}

static void destroy_thread(PyObject *self) {
    Thread *thread = (Thread *)self;
    PyObject_GC_UnTrack(self);
    Py_XDECREF(thread->call);
    replace_hooks(thread, NULL);
    Py_XDECREF(thread->hooked);
    PyObject_GC_Del(self);
}

static void destroy_call(PyObject *self) {
    Call *call = (Call *)self;
    while (call->parent && Py_REFCNT(call->parent) == 1) { /* Recursion could fill the stack. */
        OWNED Call *parent = call->parent;
        call->parent = parent->parent;
        parent->parent = NULL;
    }
    Py_XDECREF(call->parent);
    Py_XDECREF(call->thread);
    Py_XDECREF(call->place);
    Py_XDECREF(call->end);
    Py_XDECREF(call->token);
    PyObject_Free(self);
}

static int traverse_hook(PyObject *self, visitproc visit, void *arg) {
    Hook *hook = (Hook *)self;
    Py_VISIT(hook->kit);
    Py_VISIT(hook->carrier);
    Py_VISIT(hook->table);
    return 0;
}

static void destroy_hook(PyObject *self) {
    Hook *hook = (Hook *)self;
    PyObject_GC_UnTrack(self);
    Py_XDECREF(hook->kit);
    Py_XDECREF(hook->carrier);
    Py_XDECREF(hook->table);
    Py_XDECREF(hook->owner);
    PyObject_GC_Del(self);
}

#define TYPE(Name, flags, ...) { \
    PyVarObject_HEAD_INIT(NULL, 0) .tp_name = "compiled_calls." #Name, \
    .tp_basicsize = sizeof(Name), .tp_flags = Py_TPFLAGS_DEFAULT | flags, __VA_ARGS__}
static PyTypeObject call_type = TYPE(Call, 0, .tp_dealloc = destroy_call);
static PyTypeObject thread_type = TYPE(
    Thread, Py_TPFLAGS_HAVE_GC, .tp_traverse = traverse_thread, .tp_dealloc = destroy_thread);
static PyTypeObject hook_type = TYPE(
    Hook, Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_HAVE_VECTORCALL,
    .tp_traverse = traverse_hook, .tp_dealloc = destroy_hook,
    .tp_call = PyVectorcall_Call, .tp_vectorcall_offset = offsetof(Hook, run));

/* Functions that return int give 0, or -1 with an exception. */

static int wrong(const char *expected) {
    PyErr_Format(PyExc_TypeError, "expected %s", expected);
    return -1;
}

static int drop(PyObject *result) {
    if (!result) return -1;
    Py_DECREF(result);
    return 0;
}

/* `except Exception as error: kit.error(doing, error)` */
static int report(PyObject *kit, const char *doing) {
    if (!PyErr_ExceptionMatches(PyExc_Exception)) return -1;
    OWNED PyObject *type = NULL, *error = NULL, *traceback = NULL;
    PyErr_Fetch(&type, &error, &traceback);
    PyErr_NormalizeException(&type, &error, &traceback);
    return drop(PyObject_CallFunction(KIT(error), "sO", doing, error));
}

static int as_number(PyObject *object, long long *number) {
    if (!object) return -1;
    *number = PyLong_AsLongLong(object);
    return *number == -1 && PyErr_Occurred() ? -1 : 0;
}

static int next_number(PyObject *kit, long long *number) {
    OWNED PyObject *object = PyObject_CallNoArgs(KIT(next_number));
    return as_number(object, number);
}

/* `table.get(key) or make(argument)` */
static PyObject *found_or_made(PyObject *table, PyObject *key, PyObject *make, PyObject *argument) {
    PyObject *found = key ? PyDict_GetItemWithError(table, key) : NULL;
    if (found) return Py_NewRef(found);
    return PyErr_Occurred() ? NULL : PyObject_CallOneArg(make, argument);
}

/* `place.side`, or `make(place)` if that is None. */
static PyObject *pair_of(PyObject *place, PyObject *side, PyObject *make) {
    OWNED PyObject *pair = PyObject_GetAttr(place, side);
    if (pair == Py_None) Py_SETREF(pair, PyObject_CallOneArg(make, place));
    return pair && !PyTuple_Check(pair) ? (wrong("a tuple"), NULL) : Py_XNewRef(pair);
}

static int begin(PyObject *pair, PyObject **end, PyObject **token) {
    if (PyTuple_GET_SIZE(pair) != 2) return wrong("a pair");
    *end = Py_NewRef(PyTuple_GET_ITEM(pair, 1));
    return (*token = PyObject_CallNoArgs(PyTuple_GET_ITEM(pair, 0))) ? 0 : -1;
}

static int owns(Call *call, long long number) {
    return call->first <= number && number < call->past;
}

/* Backward */

/* Sets `innermost` to the first call of `running`, from its end, that owns the node. */
static int end_others(PyObject *running, long long number, Call **innermost) {
    for (Py_ssize_t count; (count = PyList_GET_SIZE(running));) {
        OWNED PyObject *last = Py_NewRef(PyList_GET_ITEM(running, count - 1));
        Call *call = (Call *)PyTuple_GET_ITEM(last, 0);
        if (owns(call, number)) {
            *innermost = (Call *)Py_NewRef(call);
            break;
        }
        if (PyList_SetSlice(running, count - 1, count, NULL) < 0) return -1;
        PyObject *end = PyTuple_GET_ITEM(last, 1), *token = PyTuple_GET_ITEM(last, 2);
        if (drop(PyObject_CallOneArg(end, token))) return -1;
    }
    return 0;
}

/* Outermost first. `innermost` is NULL or among the parents of `call`, and is already running. */
static int begin_owners(PyObject *kit, PyObject *running, Call *call, Call *innermost,
                        long long number) {
    while (call != innermost && !owns(call, number)) call = call->parent;
    if (call == innermost) return 0;
    if (begin_owners(kit, running, call->parent, innermost, number)) return -1;
    OWNED PyObject *end = NULL, *token = NULL;
    OWNED PyObject *pair = pair_of(call->place, NAME(backward), KIT(backward_pair));
    if (!pair || begin(pair, &end, &token)) return -1;
    OWNED PyObject *entry = PyTuple_Pack(3, call, end, token);
    return entry ? PyList_Append(running, entry) : -1;
}

static int follow_node(PyObject *kit, Call *owner, long long number) {
    OWNED PyObject *id = PyObject_CallNoArgs(KIT(pass_id));
    OWNED PyObject *running = found_or_made(KIT(passes), id, KIT(pass_begins), id);
    if (!running) return -1;
    if (!PyList_Check(running)) return wrong("a list");
    OWNED Call *innermost = NULL;
    if (end_others(running, number, &innermost)) return -1;
    Call *call = owner;
    while (call && call != innermost) call = call->parent;
    if (call != innermost) return 0;
    OWNED PyObject *emitting = PyObject_GetAttr(KIT(board), NAME(emitting));
    if (!emitting) return -1;
    return emitting == Py_True ? begin_owners(kit, running, owner, innermost, number) : 0;
}

static PyObject *node_runs(PyObject *self, PyObject *const *Py_UNUSED(args),
                           size_t Py_UNUSED(count), PyObject *Py_UNUSED(keywords)) {
    Hook *hook = (Hook *)self;
    OWNED Call *owner = (Call *)Py_XNewRef(hook->owner);
    int failed = follow_node(hook->kit, owner, hook->number);
    if (failed && report(hook->kit, "following a module's backward")) return NULL;
    Py_RETURN_NONE;
}

/* Edges */

static Hook *new_hook(PyObject *kit, Thread *thread) {
    OWNED Hook *hook = (Hook *)PyType_GenericAlloc(&hook_type, 0);
    OWNED PyObject *pair = hook ? PyObject_CallNoArgs(KIT(new_carrier)) : NULL;
    PyObject *carrier, *table;
    if (!pair || !PyArg_ParseTuple(pair, "OO!", &carrier, &PyDict_Type, &table)) return NULL;
    hook->run = node_runs;
    hook->kit = Py_NewRef(kit);
    hook->carrier = Py_NewRef(carrier);
    hook->table = Py_NewRef(table);
    Py_CLEAR(pair);
    thread->unused = Py_MIN(thread->unused, Py_REFCNT(table));
    return (Hook *)Py_NewRef(hook);
}

static Hook *unused_hook(PyObject *kit, Thread *thread) {
    Py_ssize_t count = PyList_GET_SIZE(thread->hooks);
    for (int tries = count ? 2 : 0; tries; tries--) {
        thread->at = (thread->at + 1) % count;
        Hook *hook = (Hook *)PyList_GET_ITEM(thread->hooks, thread->at);
        if (Py_REFCNT(hook->table) == thread->unused) return (Hook *)Py_NewRef(hook);
    }
    OWNED Hook *hook = new_hook(kit, thread);
    if (!hook || PyList_Insert(thread->hooks, thread->at, (PyObject *)hook) < 0) return NULL;
    return (Hook *)Py_NewRef(hook);
}

static int hook_node(PyObject *kit, Thread *thread, PyObject *tensor, Call *owner, long long now) {
    OWNED PyObject *node = PyObject_GetAttr(tensor, NAME(grad_fn));
    if (!node) return -1;
    if (node == Py_None) return 0;
    thread->seen = tensor;
    thread->seen_at = now;
    OWNED PyObject *number = PyObject_CallMethodNoArgs(node, NAME(_sequence_nr));
    long long value;
    int known = as_number(number, &value) ? -1 : PySet_Contains(thread->hooked, number);
    if (known) return known < 0 ? -1 : 0;
    if (value < now && PySet_Add(thread->hooked, number) < 0) return -1;
    OWNED Hook *hook = unused_hook(kit, thread);
    if (!hook) return -1;
    hook->number = value;
    Py_XSETREF(hook->owner, (Call *)Py_NewRef(owner));
    if (!PyDict_GET_SIZE(hook->table) && PyDict_SetItem(hook->table, zero, (PyObject *)hook) < 0)
        return -1;
    return drop(PyObject_CallMethodOneArg(node, NAME(_register_hook_dict), hook->carrier));
}

static int hook_node_unwatched(PyObject *kit, Thread *thread, PyObject *tensor, Call *owner,
                               long long now) {
    OWNED PyObject *guard = PyObject_CallNoArgs(KIT(unwatched));
    if (!guard || drop(PyObject_CallMethodNoArgs(guard, NAME(__enter__)))) return -1;
    int failed = hook_node(kit, thread, tensor, owner, now);
    PyObject *type, *error, *traceback;
    PyErr_Fetch(&type, &error, &traceback);
    int stuck = drop(PyObject_CallMethod(guard, "__exit__", "OOO", Py_None, Py_None, Py_None));
    if (failed) PyErr_Restore(type, error, traceback);
    return failed || stuck ? -1 : 0;
}

static int hook(PyObject *kit, Thread *thread, PyObject *value, Call *owner, long long now,
                int levels) {
    if (now == thread->seen_at && value == thread->seen) return 0;
    if (PyObject_TypeCheck(value, (PyTypeObject *)KIT(tensor))) {
        OWNED PyObject *watched = PyObject_CallOneArg(KIT(is_watched), value);
        if (!watched) return -1;
        if (watched == Py_False) return hook_node(kit, thread, value, owner, now);
        return hook_node_unwatched(kit, thread, value, owner, now);
    }
    if (!levels || !(PyTuple_Check(value) || PyList_Check(value) || PyDict_Check(value))) return 0;
    OWNED PyObject *values =
        PyTuple_Check(value) ? Py_NewRef(value) : PyObject_CallOneArg(KIT(values_in), value);
    if (!values) return -1;
    if (!PyTuple_Check(values)) return wrong("a tuple");
    for (Py_ssize_t at = 0; at < PyTuple_GET_SIZE(values) && at < MOST_VALUES; at++)
        if (hook(kit, thread, PyTuple_GET_ITEM(values, at), owner, now, levels - 1)) return -1;
    return 0;
}

/* Forward */

static Thread *this_thread(PyObject *kit) {
    PyObject *known = PyObject_GetAttr(KIT(local), NAME(thread));
    if (known || !PyErr_ExceptionMatches(PyExc_AttributeError)) return (Thread *)known;
    PyErr_Clear();
    OWNED Thread *thread = (Thread *)PyType_GenericAlloc(&thread_type, 0);
    if (!thread || !(thread->hooked = PySet_New(NULL))) return NULL;
    if (!(thread->hooks = PyList_New(0))) return NULL;
    thread->unused = PY_SSIZE_T_MAX;
    if (PyObject_SetAttr(KIT(local), NAME(thread), (PyObject *)thread) < 0) return NULL;
    return (Thread *)Py_NewRef(thread);
}

static int begin_model(PyObject *kit, Thread *thread) {
    OWNED PyObject *may_hook = PyObject_CallNoArgs(KIT(model_called));
    if (!may_hook) return -1;
    thread->hooks_now = may_hook == Py_True;
    thread->seen = NULL;
    if (PyList_GET_SIZE(thread->hooks) > MOST_HOOKS) {
        PyObject *none = PyList_New(0);
        if (!none) return -1;
        replace_hooks(thread, none);
    }
    return PySet_GET_SIZE(thread->hooked) > MOST_REMEMBERED ? PySet_Clear(thread->hooked) : 0;
}

static PyObject *begin_call(PyObject *kit, PyObject *args) {
    PyObject *module = PyTuple_GetItem(args, 0);
    OWNED PyObject *id = module ? PyLong_FromVoidPtr(module) : NULL;
    OWNED PyObject *place = found_or_made(KIT(places), id, KIT(add_model), module);
    OWNED PyObject *pair = place ? pair_of(place, NAME(forward), KIT(forward_pair)) : NULL;
    if (!pair) return NULL;
    if (!PyTuple_GET_SIZE(pair)) Py_RETURN_NONE;
    OWNED Call *call = (Call *)PyType_GenericAlloc(&call_type, 0);
    OWNED Thread *thread = call ? this_thread(kit) : NULL;
    if (!thread || next_number(kit, &call->first)) return NULL;
    long long now = call->past = call->first;
    call->place = Py_NewRef(place);
    call->parent = (Call *)Py_XNewRef(thread->call);
    if (!call->parent) {
        if (begin_model(kit, thread)) return NULL;
    } else if (thread->hooks_now) {
        for (Py_ssize_t at = 1; at < PyTuple_GET_SIZE(args); at++)
            if (hook(kit, thread, PyTuple_GET_ITEM(args, at), call->parent, now, MOST_LEVELS))
                return NULL;
    }
    if (begin(pair, &call->end, &call->token)) return NULL;
    call->thread = (Thread *)Py_NewRef(thread);
    Py_XSETREF(thread->call, (Call *)Py_NewRef(call));
    return Py_NewRef(call);
}

static PyObject *enter(PyObject *kit, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return wrong("args and kwargs"), NULL;
    PyObject *call = begin_call(kit, args[0]);
    if (call || report(kit, "naming a module")) return call;
    Py_RETURN_NONE;
}

/* `result` is NULL if the module gave none. */
static PyObject *end_call(PyObject *kit, PyObject *token, PyObject *result) {
    Call *call = (Call *)token;
    if (!Py_IS_TYPE(token, &call_type) || !call->thread) Py_RETURN_NONE;
    OWNED Thread *thread = call->thread;
    call->thread = NULL;
    Call *open = call->parent;
    while (open && !open->thread) open = open->parent;
    Py_XSETREF(thread->call, (Call *)Py_XNewRef(open));
    if (result) {
        int failed = next_number(kit, &call->past);
        if (!failed && call->past > call->first && thread->hooks_now)
            failed = hook(kit, thread, result, call, call->past, MOST_LEVELS);
        if (failed && report(kit, "following a module's backward")) return NULL;
    }
    return PyObject_CallOneArg(call->end, call->token);
}

static PyObject *leave(PyObject *kit, PyObject *token) { return end_call(kit, token, NULL); }

static PyObject *returned(PyObject *kit, PyObject *const *args, Py_ssize_t count) {
    return count == 2 ? end_call(kit, args[0], args[1]) : (wrong("a token and a result"), NULL);
}

static PyObject *follow(PyObject *Py_UNUSED(module), PyObject *named) {
    static PyMethodDef parts[] = {
        {"enter", (PyCFunction)(void (*)(void))enter, METH_FASTCALL, NULL},
        {"leave", leave, METH_O, NULL},
        {"returned", (PyCFunction)(void (*)(void))returned, METH_FASTCALL, NULL},
    };
    OWNED PyObject *fields = PyList_New(0);
    for (int at = 0; fields && at < KIT_SIZE; at++) {
        OWNED PyObject *field = PyObject_GetAttr(named, names[at]);
        if (!field || PyList_Append(fields, field) < 0) return NULL;
    }
    OWNED PyObject *kit = fields ? PyList_AsTuple(fields) : NULL;
    if (!kit) return NULL;
    if (!PyType_Check(KIT(tensor))) return wrong("a type"), NULL;
    return Py_BuildValue("NNN", PyCFunction_New(&parts[0], kit), PyCFunction_New(&parts[1], kit),
                         PyCFunction_New(&parts[2], kit));
}

PyMODINIT_FUNC PyInit_compiled_calls(void) {
    static const char *texts[NAMES] = {KIT_FIELDS(AS_TEXT) OTHER_NAMES(AS_TEXT)};
    static PyMethodDef methods[] = {{"follow", follow, METH_O, NULL}, {0}};
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "compiled_calls", .m_size = -1, .m_methods = methods};
    for (int at = 0; at < NAMES; at++)
        if (!(names[at] = PyUnicode_InternFromString(texts[at]))) return NULL;
    if (!(zero = PyLong_FromLong(0))) return NULL;
    if (PyType_Ready(&thread_type) < 0 || PyType_Ready(&call_type) < 0) return NULL;
    if (PyType_Ready(&hook_type) < 0) return NULL;
    return PyModule_Create(&definition);
}
