tailrace_library(base NEEDS Threads::Threads)
