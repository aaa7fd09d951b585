tailrace_library(base
  SOURCES file.cpp file_watch.cpp mapping_guard.cpp machine.cpp read_ahead.cpp sip_hash.cpp thread_pool.cpp
  NEEDS Threads::Threads)
