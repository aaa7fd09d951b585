tailrace_library(base SOURCES file.cpp NEEDS Threads::Threads)
