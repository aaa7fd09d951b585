tailrace_library(base SOURCES file.cpp read_ahead.cpp thread_pool.cpp NEEDS Threads::Threads)
