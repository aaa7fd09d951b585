tailrace_library(base SOURCES file.cpp thread_pool.cpp NEEDS Threads::Threads)
