// Offers driver.c and memory.c to Python as built-in functions, which cost far less to call than those of ctypes.

typedef struct object object;
typedef struct {
  const char *name;
  object *(*function)(object *self, object *argument);
  int flags;
  const char *doc;
} PyMethodDef;
enum { METH_O = 8 };

static object *(*PyCFunction_NewEx)(const PyMethodDef *, object *self, object *module);
static object *(*PyObject_CallFunctionObjArgs)(object *, ...);
static object *(*Py_BuildValue)(const char *, ...);
static object *(*PyLong_FromLongLong)(long long);
static intptr_t (*PyBytes_Size)(object *);
static char *(*PyBytes_AsString)(object *);
static object *(*PyTuple_GetItem)(object *, intptr_t);
static object *(*PyList_GetItem)(object *, intptr_t);
static void *(*PyEval_SaveThread)(void);
static void (*PyEval_RestoreThread)(void *);

void link_runtime(void *(*find)(const char *), int may_have_dead_pool) {
  LINK(PyCFunction_NewEx), LINK(PyObject_CallFunctionObjArgs), LINK(Py_BuildValue), LINK(PyLong_FromLongLong);
  LINK(PyBytes_AsString), LINK(PyBytes_Size), LINK(PyTuple_GetItem), LINK(PyList_GetItem);
  LINK(PyEval_SaveThread), LINK(PyEval_RestoreThread);
  link_driver(find, may_have_dead_pool);
  link_memory(find);
}

static object *run_packed_batches(object *self, object *bytes) {
  const int64_t *words = (const int64_t *)PyBytes_AsString(bytes);
  if (!words) return 0;
  const int64_t *end = words + PyBytes_Size(bytes) / sizeof *words;
  void *thread = PyEval_SaveThread();
  int64_t failed = run_batches(words, end);
  PyEval_RestoreThread(thread);
  return PyLong_FromLongLong(failed);
}

object *new_batch_runner(object *self) {
  static const PyMethodDef definition = {"run_batches", run_packed_batches, METH_O};
  return PyCFunction_NewEx(&definition, self, 0);
}

// Which items of a list to check, and how to read them. Other classes than these may have no storage to ask about.
typedef struct {
  int64_t tensor_class, parameter_class, class_offset, handle_offset, count, places[];
} selection;

// `self` is a packed selection, and a function to give the list to unless all is well.
static object *check_memory(object *self, object *list) {
  const selection *s = (const selection *)PyBytes_AsString(PyTuple_GetItem(self, 0));
  for (int64_t i = 0; i < s->count; i++) {
    const char *item = (const char *)PyList_GetItem(list, s->places[i]);
    if (!item) return 0;
    intptr_t class = *(const intptr_t *)(item + s->class_offset);
    if ((class != s->tensor_class && class != s->parameter_class) || !has_memory(item + s->handle_offset))
      return PyObject_CallFunctionObjArgs(PyTuple_GetItem(self, 1), list, (object *)0);
  }
  return Py_BuildValue("");
}

object *new_memory_check(object *self) {
  static const PyMethodDef definition = {"check_memory", check_memory, METH_O};
  return PyCFunction_NewEx(&definition, self, 0);
}
