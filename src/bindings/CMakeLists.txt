find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# nanobind takes the stable ABI from Python 3.12 on.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS grammars.cpp inspection.cpp live_model.cpp module.cpp
  pooling.cpp quantization.cpp requests.cpp)
tailrace_configure(_core)
target_link_libraries(_core PRIVATE tailrace_quantize ${CMAKE_DL_LIBS})
# Export the entry point alone, so that our static CUDA runtime never mixes with PyTorch's.
if(CMAKE_SYSTEM_NAME STREQUAL "Linux")
  target_link_options(_core PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endif()

# mypy reads the stub beside the Python sources. A wheel's build leaves the checkout alone.
set(stub ${PROJECT_SOURCE_DIR}/python/tailrace/_core.pyi)
if(SKBUILD_STATE STREQUAL "wheel")
  set(stub ${CMAKE_CURRENT_BINARY_DIR}/_core.pyi)
  install(FILES ${stub} DESTINATION tailrace)
endif()
nanobind_add_stub(_core_stub MODULE _core OUTPUT ${stub} PYTHON_PATH $<TARGET_FILE_DIR:_core> DEPENDS _core
  PATTERN_FILE ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt)

install(TARGETS _core LIBRARY DESTINATION tailrace)
install(FILES ${PROJECT_SOURCE_DIR}/python/lmdeploy.py DESTINATION .)
