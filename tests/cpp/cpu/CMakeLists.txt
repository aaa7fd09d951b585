tailrace_test(cpu SOURCES machine_test.cpp NEEDS tailrace_cpu)
