#pragma once

#include <nanobind/nanobind.h>

#include <string>

#include "weights.h"

namespace nb = nanobind;

namespace mlx_moe {

class KeyBuilder {
 public:
  KeyBuilder() { bytes_.reserve(512); }

  // Each entry starts with its Python type, which makes the encoding unambiguous.
  bool add(nb::handle value) {
    PyObject* object = value.ptr();
    append(Py_TYPE(object));
    if (value.is_none()) return true;
    if (PyFloat_CheckExact(object)) return append(PyFloat_AsDouble(object));
    if (PyLong_CheckExact(object) || PyBool_Check(object)) {
      int overflow = 0;
      return append(PyLong_AsLongLongAndOverflow(object, &overflow)) && !overflow;
    }
    if (PyUnicode_CheckExact(object)) return add_string(object);
    if (const array* a; nb::try_cast(value, a, false)) {
      return append(a->dtype().val()) && append(a->shape().data(), a->ndim());
    }
    if (const mx::Dtype* dtype; nb::try_cast(value, dtype, false)) return append(dtype->val());
    // Weights are immutable, so their serial number identifies them.
    const nb::object serial = nb::getattr(value, "_serial", nb::none());
    return PyLong_CheckExact(serial.ptr()) && add(serial);
  }

  nb::bytes to_bytes() const { return nb::bytes(bytes_.data(), bytes_.size()); }

 private:
  bool add_string(PyObject* text) {
    Py_ssize_t size = 0;
    const char* utf8 = PyUnicode_AsUTF8AndSize(text, &size);
    if (!utf8) PyErr_Clear();
    return utf8 && append(utf8, size);
  }

  template <class T>
  bool append(T value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));
    return true;
  }

  template <class T>
  bool append(const T* values, size_t count) {
    append(count);
    bytes_.append(reinterpret_cast<const char*>(values), count * sizeof(T));
    return true;
  }

  std::string bytes_;
};

// Returns a cache key for argument validation: calls with equal keys validate identically. Returns
// None if an argument has an unsupported type.
inline nb::object get_call_key(nb::str op, nb::dict arguments) {
  KeyBuilder key;
  bool is_supported = key.add(op);
  for (const auto [name, value] : arguments)
    is_supported = is_supported && key.add(name) && key.add(value);
  return is_supported ? nb::object(key.to_bytes()) : nb::none();
}

}  // namespace mlx_moe
