/* emx-onnx-cgen's C as a Python function with the least overhead there is: no check, and no copy.
 * The build defines SOURCE, the generated file, and the C and NumPy types of the two ports. */
#include <Python.h>
#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>

#include SOURCE

/* For ctypes. */
__attribute__((visibility("default"))) void run_model(void *obs, void *action) { model(obs, action); }

static PyObject *act(PyObject *self, PyObject *obs) {
    npy_intp size = ACTION_SIZE;
    PyObject *action = PyArray_SimpleNew(1, &size, ACTION_TYPE);
    if (action) model(PyArray_DATA((PyArrayObject *)obs), PyArray_DATA((PyArrayObject *)action));
    return action;
}

static PyObject *load(PyObject *self, PyObject *path) {
#ifdef WEIGHTS_IN_FILE
    if (!model_load(PyUnicode_AsUTF8(path))) return PyErr_SetFromErrno(PyExc_OSError);
#endif
    Py_RETURN_NONE;
}

static PyMethodDef functions[] = {{"act", act, METH_O}, {"load", load, METH_O}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "emx", .m_methods = functions};

PyMODINIT_FUNC PyInit_emx(void) {
    import_array();
    return PyModule_Create(&definition);
}
