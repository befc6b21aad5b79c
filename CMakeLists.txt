cmake_minimum_required(VERSION 3.25)
project(mlx_moe LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

find_package(Python 3.12 REQUIRED COMPONENTS Interpreter Development.Module)

function(query_python variable code)
  if(DEFINED CACHE{${variable}})
    return()
  endif()
  execute_process(COMMAND "${Python_EXECUTABLE}" -c "${code}" OUTPUT_VARIABLE output
                  OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${output}" PARENT_SCOPE)
endfunction()

query_python(nanobind_DIR "import nanobind; print(nanobind.cmake_dir())")
find_package(nanobind CONFIG REQUIRED)

# MLX's own CMake package refers to paths inside Xcode.app, so the library is linked directly.
query_python(MLX_DIR "import mlx.core, os; print(os.path.dirname(mlx.core.__file__))")
query_python(MLX_VERSION "import mlx.core; print(mlx.core.__version__)")
add_library(mlx SHARED IMPORTED)
set_target_properties(mlx PROPERTIES
  IMPORTED_LOCATION "${MLX_DIR}/lib/libmlx${CMAKE_SHARED_LIBRARY_SUFFIX}"
  INTERFACE_INCLUDE_DIRECTORIES "${MLX_DIR}/include"
  # The layout of MLX's classes depends on NDEBUG, and its wheels define it.
  INTERFACE_COMPILE_DEFINITIONS NDEBUG)

add_subdirectory(moe_core/csrc)

set(CSRC mlx_moe/csrc)
nanobind_add_module(_ext NB_STATIC NB_SUPPRESS_WARNINGS NOMINSIZE NB_DOMAIN mlx
  ${CSRC}/bindings.cpp
  ${CSRC}/cpu_adapter/enqueue.cpp
  ${CSRC}/fallback/attention.cpp
  ${CSRC}/fallback/delta.cpp
  ${CSRC}/fallback/hyper.cpp
  ${CSRC}/fallback/moe.cpp
  ${CSRC}/fallback/route.cpp
  ${CSRC}/metal/delta.cpp
  ${CSRC}/metal/hyper.cpp
  ${CSRC}/metal/kernel.cpp
  ${CSRC}/metal/moe.cpp
  ${CSRC}/metal/moe_kernels.cpp)
target_include_directories(_ext PRIVATE ${CSRC})
target_link_libraries(_ext PRIVATE mlx moe_cpu)

# Parsing the headers of MLX and nanobind takes longer than compiling most of these files.
set_target_properties(_ext nanobind-static PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

if(APPLE)
  target_sources(_ext PRIVATE ${CSRC}/metal/apple_driver.cpp)
  set_source_files_properties(${CSRC}/metal/apple_driver.cpp PROPERTIES
    SKIP_UNITY_BUILD_INCLUSION ON)
  target_include_directories(_ext SYSTEM PRIVATE "${MLX_DIR}/include/metal_cpp")
  target_link_libraries(_ext PRIVATE objc)
endif()

# Shaders compile on the user's Mac, from source embedded in the extension, so that no Metal library
# has to load across macOS versions. metal/moe/route.metal becomes shaders::moe_route.
file(GLOB SHADERS CONFIGURE_DEPENDS metal/*/*)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${SHADERS})
foreach(shader ${SHADERS})
  string(REGEX REPLACE ".*/(.+)/(.+)[.].+" "\\1_\\2" name "${shader}")
  file(READ ${shader} text)
  string(APPEND EMBEDDED "constexpr char ${name}[] = R\"metal(${text})metal\";\n")
endforeach()
file(CONFIGURE OUTPUT shaders.h CONTENT "namespace shaders {\n@EMBEDDED@}\n" @ONLY)
target_include_directories(_ext PRIVATE metal "${CMAKE_BINARY_DIR}")

set(ORIGIN "$<IF:$<PLATFORM_ID:Darwin>,@loader_path,$ORIGIN>")
set_target_properties(_ext PROPERTIES INSTALL_RPATH "${ORIGIN}/../mlx/lib;${ORIGIN}/../moe_core")

file(WRITE "${CMAKE_BINARY_DIR}/_build.py"
  "MLX_VERSION = \"${MLX_VERSION}\"\nNANOBIND_VERSION = \"${nanobind_VERSION}\"\n")
install(TARGETS _ext LIBRARY DESTINATION mlx_moe)
install(FILES "${CMAKE_BINARY_DIR}/_build.py" DESTINATION mlx_moe)
