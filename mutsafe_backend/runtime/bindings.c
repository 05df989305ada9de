// Offers driver.c and memory.c to Python as built-in functions, which cost far less to call than those of ctypes.

typedef struct object object;
typedef struct {
  const char *name;
  void *function;
  int flags;
  const char *doc;
} PyMethodDef;
enum { METH_O = 8, METH_FASTCALL = 128 };

static object *(*PyCFunction_NewEx)(const PyMethodDef *, object *self, object *module);
static object *(*PyObject_CallFunctionObjArgs)(object *, ...);
static object *(*PyObject_CallMethod)(object *, const char *name, const char *format, ...);
static object *(*Py_BuildValue)(const char *, ...);
static object *(*PyLong_FromLongLong)(long long);
static long long (*PyLong_AsLongLong)(object *);
static double (*PyFloat_AsDouble)(object *);
static object *(*PyBytes_FromStringAndSize)(const char *, intptr_t);
static char *(*PyBytes_AsString)(object *);
static object *(*PyTuple_GetItem)(object *, intptr_t);
static object *(*PyList_GetItem)(object *, intptr_t);
static void (*Py_DecRef)(object *);
static object *(*PyErr_Occurred)(void);
static object *(*PyErr_NoMemory)(void);
static void *(*PyEval_SaveThread)(void);
static void (*PyEval_RestoreThread)(void *);
static int32_t (*aoti_torch_get_data_ptr)(tensor, void **);

// How to read a Python tensor. Other classes than these two may have no storage to ask about.
static struct layout {
  int64_t tensor_class, parameter_class, class_offset, handle_offset;
} python;

void link_runtime(void *(*find)(const char *), int may_have_dead_pool, const struct layout *layout) {
  LINK(PyCFunction_NewEx), LINK(PyObject_CallFunctionObjArgs), LINK(PyObject_CallMethod), LINK(Py_BuildValue);
  LINK(PyLong_FromLongLong), LINK(PyLong_AsLongLong), LINK(PyFloat_AsDouble), LINK(PyBytes_FromStringAndSize);
  LINK(PyBytes_AsString), LINK(PyTuple_GetItem), LINK(PyList_GetItem), LINK(Py_DecRef), LINK(PyErr_Occurred);
  LINK(PyErr_NoMemory), LINK(PyEval_SaveThread), LINK(PyEval_RestoreThread), LINK(aoti_torch_get_data_ptr);
  link_driver(find, may_have_dead_pool);
  link_memory(find);
  python = *layout;
}

// The handle of a plain tensor or parameter, or null.
static tensor handle_of(object *item) {
  intptr_t class = *(const intptr_t *)((const char *)item + python.class_offset);
  return class == python.tensor_class || class == python.parameter_class ? (const char *)item + python.handle_offset : 0;
}

// `item.data_ptr()`, or -1 with an exception.
static int64_t address_of(object *item) {
  void *first;
  if (handle_of(item) && !aoti_torch_get_data_ptr(handle_of(item), &first)) return (intptr_t)first;
  object *result = PyObject_CallMethod(item, "data_ptr", 0);
  int64_t address = result ? PyLong_AsLongLong(result) : -1;
  Py_DecRef(result);
  return address;
}

// The bytes of the arguments' addresses.
static object *addresses(object *self, object *const *items, intptr_t count) {
  object *bytes = PyBytes_FromStringAndSize(0, count * sizeof(int64_t));
  int64_t *words = bytes ? (int64_t *)PyBytes_AsString(bytes) : 0;
  for (intptr_t i = 0; bytes && i < count; i++)
    if ((words[i] = address_of(items[i])) == -1 && PyErr_Occurred()) Py_DecRef(bytes), bytes = 0;
  return bytes;
}

// The driver's words, each a constant plus one of the call's arguments. Those count from 1, and number 0 is zero.
// The arguments are tensors, then integers, then floats.
typedef struct {
  int64_t tensors, integers, count;
  struct {
    int64_t argument, constant;
  } words[];
} template;

static int64_t word_of(const template *t, object *const *arguments, intptr_t i) {
  if (i < t->tensors) return address_of(arguments[i]);
  if (i < t->tensors + t->integers) return PyLong_AsLongLong(arguments[i]);
  return (union { double number; int64_t bits; }){PyFloat_AsDouble(arguments[i])}.bits;
}

// `self` is a packed template. It is filled in anew for each call, so that threads can share it.
static object *run_template(object *self, object *const *arguments, intptr_t count) {
  const template *t = (const template *)PyBytes_AsString(self);
  int64_t *values = __builtin_malloc((1 + count + t->count) * sizeof *values);
  if (!values) return PyErr_NoMemory();
  int64_t *words = values + 1 + count, failed = 0;
  values[0] = 0;
  for (intptr_t i = 0; i < count && !PyErr_Occurred(); i++) values[1 + i] = word_of(t, arguments, i);
  if (!PyErr_Occurred()) {
    for (int64_t i = 0; i < t->count; i++) words[i] = values[t->words[i].argument] + t->words[i].constant;
    void *thread = PyEval_SaveThread();
    failed = run_batches(words, words + t->count);
    PyEval_RestoreThread(thread);
  }
  __builtin_free(values);
  return PyErr_Occurred() ? 0 : PyLong_FromLongLong(failed);
}

// `self` holds the count and the places of the items to check, and a function to give the list to unless all is well.
static object *check_memory(object *self, object *list) {
  const int64_t *places = (const int64_t *)PyBytes_AsString(PyTuple_GetItem(self, 0));
  for (int64_t i = 1; i <= places[0]; i++) {
    object *item = PyList_GetItem(list, places[i]);
    if (!item) return 0;
    if (!handle_of(item) || !has_memory(handle_of(item)))
      return PyObject_CallFunctionObjArgs(PyTuple_GetItem(self, 1), list, (object *)0);
  }
  return Py_BuildValue("");
}

// `bind_addresses(self)` and the like make the Python function.
#define BIND(name, flags)                                       \
  object *bind_##name(object *self) {                           \
    static const PyMethodDef definition = {#name, name, flags}; \
    return PyCFunction_NewEx(&definition, self, 0);             \
  }
BIND(addresses, METH_FASTCALL)
BIND(run_template, METH_FASTCALL)
BIND(check_memory, METH_O)
