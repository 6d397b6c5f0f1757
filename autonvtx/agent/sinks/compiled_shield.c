/* Keeps the job's exceptions alive across a gc callback that is written in Python.

   A signal's handler runs in the first Python frame after the signal, and the collector discards
   what its callbacks raise. So Ctrl-C during a long collection would be lost in our callback. */

#include <Python.h>

#include <sys/syscall.h>
#include <unistd.h>

#if defined(Py_GIL_DISABLED) || defined(PYPY_VERSION) || !defined(__linux__)
#error "needs CPython with a GIL, on Linux"
#endif

static int raise_again(void *exception) {
    PyErr_SetObject((PyObject *)Py_TYPE(exception), exception);
    Py_DECREF(exception);
    return -1;
}

static PyObject *call(PyObject *callback, PyObject *args) {
    PyObject *result = PyObject_Call(callback, args, NULL);
    if (result) return result;
    /* These are about our own frame. The job will meet the limit by itself, or not at all. */
    if (PyErr_ExceptionMatches(PyExc_RecursionError) || PyErr_ExceptionMatches(PyExc_MemoryError)) {
        PyErr_Clear();
        Py_RETURN_NONE;
    }
    PyObject *type, *exception, *traceback;
    PyErr_Fetch(&type, &exception, &traceback);
    PyErr_NormalizeException(&type, &exception, &traceback);
    /* The callback has yet to do its work. If it fails again, the fault was its own. */
    result = PyObject_Call(callback, args, NULL);
    if (!result) {
        PyErr_Clear();
    } else if (syscall(SYS_gettid) != getpid()) {
        /* Signals go to the main thread, so another thread has raised this one in here. */
        PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), type);
    } else if (Py_AddPendingCall(raise_again, exception) == 0) {
        exception = NULL;
    }
    Py_XDECREF(result);
    Py_XDECREF(type);
    Py_XDECREF(exception);
    Py_XDECREF(traceback);
    Py_RETURN_NONE;
}

static PyObject *shielded(PyObject *Py_UNUSED(module), PyObject *callback) {
    static PyMethodDef definition = {"autonvtx_gc_callback", call, METH_VARARGS, NULL};
    return PyCFunction_New(&definition, callback);
}

PyMODINIT_FUNC PyInit_compiled_shield(void) {
    static PyMethodDef methods[] = {{"shielded", shielded, METH_O, NULL}, {0}};
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, .m_name = "compiled_shield", .m_size = -1, .m_methods = methods,
    };
    return PyModule_Create(&definition);
}
