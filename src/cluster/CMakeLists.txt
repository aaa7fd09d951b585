tailrace_library(cluster
  SOURCES cluster.cpp host_communicator.cpp node_options.cpp rendezvous.cpp socket.cpp watchdog.cpp
  NEEDS tailrace_base Threads::Threads)
