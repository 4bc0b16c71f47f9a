// Filling a large new buffer is mostly page faults. Linux can take a run of them in one call.
#ifndef INDUCTOR_NT_PAGES
#define INDUCTOR_NT_PAGES
#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif
namespace inductor_nt {

// glibc seldom recycles a block of this size, but other allocators do. One page in the middle tells which it is.
inline bool is_fresh(void* begin, int64_t bytes) {
#ifdef MADV_POPULATE_WRITE
  if (bytes <= (32 << 20)) return false;
  const uintptr_t middle = reinterpret_cast<uintptr_t>(begin) + bytes / 2;
  unsigned char resident = 0;
  mincore(reinterpret_cast<void*>(middle - middle % sysconf(_SC_PAGESIZE)), 1, &resident);
  return !(resident & 1);
#else
  return false;
#endif
}

// Only advice: it changes no contents, and an older kernel refuses it.
inline void map_pages(void* begin, int64_t bytes) {
#ifdef MADV_POPULATE_WRITE
  static const uintptr_t page = sysconf(_SC_PAGESIZE);
  const uintptr_t before = reinterpret_cast<uintptr_t>(begin) % page;
  if (bytes >= int64_t(8 * page)) madvise(static_cast<char*>(begin) - before, before + bytes, MADV_POPULATE_WRITE);
#endif
}

}  // namespace inductor_nt
#endif
