// Filling a large new buffer is mostly page faults. Linux can take a run of them in one call.
#ifndef INDUCTOR_NT_PAGES
#define INDUCTOR_NT_PAGES
#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif
namespace inductor_nt {

// glibc never recycles a block of this size, so none of its pages is mapped yet.
inline bool is_fresh(int64_t bytes) { return bytes > (32 << 20); }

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
