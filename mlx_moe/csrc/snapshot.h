// Detects changes to MLX modules, quickly enough to run before each of their calls.
#pragma once

#include <nanobind/nanobind.h>

#include <cstring>

#include "call_key.h"

namespace mlx_moe {

// Records a list of arrays and modules, with their classes, settings and descendants. Arrays are
// compared by identity, since `a[i] = v` replaces the array inside the same Python object.
class Snapshot {
 public:
  explicit Snapshot(nb::list values) {
    visit(values, [&](uintptr_t word, const array* a) {
      words_.push_back(word);
      if (a) arrays_.push_back(*a);
    });
  }

  bool matches(nb::list values) const {
    size_t count = 0, equal_count = 0;
    visit(values, [&](uintptr_t word, const array*) {
      equal_count += count < words_.size() && words_[count] == word;
      ++count;
    });
    return count == words_.size() && equal_count == count;
  }

 private:
  template <class Record>
  static void visit(nb::handle value, const Record& record) {
    PyObject* object = value.ptr();
    record(reinterpret_cast<uintptr_t>(Py_TYPE(object)), nullptr);
    if (PyDict_Check(object)) {
      visit_items(object, record);
      if (!PyDict_CheckExact(object)) visit(nb::getattr(value, "__dict__", nb::none()), record);
    } else if (PyList_CheckExact(object)) {
      for (nb::handle item : value) visit(item, record);
    } else if (PyFloat_CheckExact(object)) {
      record(std::bit_cast<uintptr_t>(PyFloat_AS_DOUBLE(object)), nullptr);
    } else if (PyLong_CheckExact(object) || PyUnicode_CheckExact(object)) {
      record(PyObject_Hash(object), nullptr);
    } else if (const array* a; nb::inst_check(value) && nb::try_cast(value, a, false)) {
      record(a->id(), a);
    } else {
      record(reinterpret_cast<uintptr_t>(object), nullptr);
    }
  }

  // Skips the attributes in which this package caches things.
  static void visit_items(PyObject* dict, const auto& record) {
    for (const auto [key, item] : nb::borrow<nb::dict>(dict)) {
      if (!nb::isinstance<nb::str>(key) ||
          std::strncmp(nb::borrow<nb::str>(key).c_str(), "_moe_", 5))
        visit(item, record);
    }
  }

  std::vector<uintptr_t> words_;
  std::vector<array> arrays_;  // Their ids cannot be reused while these exist.
};

}  // namespace mlx_moe
