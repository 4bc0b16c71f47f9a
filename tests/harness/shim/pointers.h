// Pointers that know their address space and their buffer. The harness rewrites `device float*` into one.
#pragma once
#include <cstddef>
#include <type_traits>

namespace shim {

inline const char* fault;  // The first undefined behaviour of this launch.
inline void fail(const char* what) {
  if (!fault) fault = what;
}

struct Buffer {
  char *data, *begin, *end;
};

enum Space { in_device, in_constant, in_threadgroup, in_thread };

template <Space space, class T>
struct Pointer {
  T* address = nullptr;
  const char *begin = nullptr, *end = nullptr;  // Null where the pointer was made from an array or by `&`.

  Pointer() = default;
  Pointer(T* address) : address(address) {}
  explicit Pointer(Buffer buffer) : address((T*)buffer.data), begin(buffer.begin), end(buffer.end) {}
  template <Space from, class U>
  Pointer(Pointer<from, U> other) : address(other.address), begin(other.begin), end(other.end) {
    static_assert(from == space, "a pointer cannot change its address space");
  }

  template <class Index>
  T& operator[](Index index) const {
    static_assert(std::is_integral_v<Index>, "an index must be an integer");
    const char* element = (const char*)(address + index);
    if (!end || (begin <= element && element + sizeof(T) <= end)) return address[index];
    fail("out-of-bounds access");
    static std::remove_const_t<T> nowhere;
    return nowhere;
  }
  T& operator*() const { return (*this)[0]; }
  T* operator->() const { return &(*this)[0]; }
  template <class Index> Pointer& operator+=(Index count) { return address += count, *this; }
  template <class Index> Pointer operator+(Index count) const { return Pointer(*this) += count; }
  operator T*() const { return address; }  // For torch's headers.
};

template <class To, Space from, class U>
To pointer_cast(Pointer<from, U> pointer) {
  Pointer<from, std::remove_reference_t<decltype(*To().address)>> result;
  result.address = reinterpret_cast<decltype(result.address)>(pointer.address);
  result.begin = pointer.begin, result.end = pointer.end;
  return result;
}

template <class To, class U>
To pointer_cast(U* pointer) {
  return reinterpret_cast<decltype(To().address)>(pointer);
}

template <class T>
T& reference(Buffer buffer) {
  if (buffer.end - buffer.data < std::ptrdiff_t(sizeof(T))) fail("a scalar argument is narrower than its parameter");
  return *(T*)buffer.data;
}

}  // namespace shim
