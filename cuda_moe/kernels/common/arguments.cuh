// Checks that the host packs a kernel's arguments as its struct lays them out. The generated source
// defines `Arguments`, and lists every field that the host passes.
#pragma once

namespace argument_checks {

enum class FieldType { unsupported, pointer, int64, float64 };

template <class T>
constexpr FieldType kFieldType = FieldType::unsupported;
template <class T>
constexpr FieldType kFieldType<T*> = FieldType::pointer;
template <>
constexpr FieldType kFieldType<long long> = FieldType::int64;
template <>
constexpr FieldType kFieldType<double> = FieldType::float64;

}  // namespace argument_checks

// NVRTC has no `offsetof`, and `__INTADDR__` is its way to define one. The unary plus drops
// references and qualifiers.
#define CHECK_ARGUMENT(field, type, offset)                                           \
  static_assert(__INTADDR__(&((Arguments*)0)->field) == offset &&                     \
                    argument_checks::kFieldType<decltype(+((Arguments*)0)->field)> == \
                        argument_checks::FieldType::type,                             \
                "The host passes field " #field " as " #type " at offset " #offset ".")

#define CHECK_ARGUMENT_BYTES(size) \
  static_assert(sizeof(Arguments) == size, "The host's size of the arguments is " #size " bytes.")
