# The CPU kernels as a shared library that depends on no framework. MLX's extension links it, and
# torch calls it through ctypes.
cmake_minimum_required(VERSION 3.25)
project(moe_cpu LANGUAGES CXX)

option(MOE_HOST_ISA_ONLY "Compile CPU kernels only for this machine's best instruction set" OFF)

set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
find_package(Threads REQUIRED)

add_library(moe_options INTERFACE)
target_include_directories(moe_options INTERFACE .)
target_compile_features(moe_options INTERFACE cxx_std_20)
# Every FMA is explicit, so that all code paths round identically. An unhandled format mode or
# activation is an error.
target_compile_options(moe_options INTERFACE -Wall -Wextra -Werror=switch -ffp-contract=off)

file(GLOB SOURCES CONFIGURE_DEPENDS cpu/*.cpp cpu/ops/*.cpp)
add_library(moe_cpu SHARED ${SOURCES})
# With a module's file name, Python's import system finds it, in an editable installation too.
set_target_properties(moe_cpu PROPERTIES
  PREFIX "" OUTPUT_NAME _cpu_kernels SUFFIX .so CXX_VISIBILITY_PRESET default
  UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
install(TARGETS moe_cpu LIBRARY DESTINATION moe_core)
target_link_libraries(moe_cpu PUBLIC moe_options Threads::Threads)

set(INSTRUCTION_SETS baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND INSTRUCTION_SETS avx2 avx512)
  set(avx2_FLAGS -mavx2 -mfma -mf16c)
  set(avx512_FLAGS -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  if(MOE_HOST_ISA_ONLY)
    execute_process(COMMAND "${CMAKE_CXX_COMPILER}" -march=native -dM -E -x c++ /dev/null
                    OUTPUT_VARIABLE host_macros COMMAND_ERROR_IS_FATAL ANY)
    if(host_macros MATCHES __AVX512VL__)
      set(INSTRUCTION_SETS avx512)
    elseif(host_macros MATCHES __AVX2__)
      set(INSTRUCTION_SETS avx2)
    else()
      set(INSTRUCTION_SETS baseline)
    endif()
  endif()
endif()

# The order matters: the linker keeps the first definition of an inline function, and that must be
# the baseline's.
foreach(name ${INSTRUCTION_SETS})
  add_library(moe_${name} OBJECT cpu/simd/kernels.cpp)
  target_compile_definitions(moe_${name} PRIVATE MOE_KERNELS=${name}_kernels)
  target_compile_options(moe_${name} PRIVATE ${${name}_FLAGS})
  target_link_libraries(moe_${name} PRIVATE moe_options)
  target_link_libraries(moe_cpu PRIVATE moe_${name})
  target_compile_definitions(moe_cpu PRIVATE MOE_HAS_${name})
endforeach()
