tailrace_library(cluster NEEDS tailrace_base)
