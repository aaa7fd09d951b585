# Defines nlohmann_json::nlohmann_json: the system's copy, else the headers of the PyPI package nlohmann-json.
if(TARGET nlohmann_json::nlohmann_json)
  return()
endif()
find_package(nlohmann_json 3.9 CONFIG QUIET)
if(NOT nlohmann_json_FOUND)
  find_package(Python COMPONENTS Interpreter QUIET)
  if(Python_FOUND)
    execute_process(
      COMMAND ${Python_EXECUTABLE} -c
        "import importlib.util; print(importlib.util.find_spec('nlohmann_json').submodule_search_locations[0])"
      OUTPUT_VARIABLE json_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  if(NOT EXISTS "${json_package}/include/nlohmann/json.hpp")
    message(FATAL_ERROR "nlohmann/json 3.9 or later was not found. "
      "Install it with `apt install nlohmann-json3-dev` or `pip install nlohmann-json`.")
  endif()
  add_library(nlohmann_json::nlohmann_json INTERFACE IMPORTED GLOBAL)
  target_include_directories(nlohmann_json::nlohmann_json INTERFACE "${json_package}/include")
endif()
