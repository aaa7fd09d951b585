tailrace_library(cuda SOURCES absent.cpp NEEDS ${CMAKE_DL_LIBS})
