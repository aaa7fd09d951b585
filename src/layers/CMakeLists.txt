tailrace_library(layers NEEDS tailrace_base)
